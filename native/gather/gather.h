// Moves tokens to experts and back. Both directions, and their gradients, are gathers, so there
// are no atomics. An index that names no row contributes zeros.
//
//   GatherRows: y[t] = the sum over k of weights[t, k] * x[index[t, k]]
//   GatherDots: dots[t, k] = x[index[t, k]] . other[t]
#pragma once
#include "native/common/cpu_job.h"

namespace te_praxis {

struct GatherArgs {
  DType dtype;
  int64_t groups, sources, targets, choices, width;  // rows of x, and of y, in each group
  const void* x;
  const int32_t* index;
  const float* weights;  // null for ones
  void* y;
  const void* other;
  float* dots;

  // Where the row for an element of `index` starts in x, or -1.
  TE_PRAXIS_INLINE int64_t Source(int64_t target, int64_t choice) const {
    const int64_t row = index[target * choices + choice];
    return row < 0 || row >= sources ? -1 : (target / targets * sources + row) * width;
  }
  TE_PRAXIS_INLINE float Weight(int64_t target, int64_t choice) const {
    return weights ? weights[target * choices + choice] : 1;
  }
};

TE_PRAXIS_DECLARE_KERNEL(GatherRows, GatherArgs)
TE_PRAXIS_DECLARE_KERNEL(GatherDots, GatherArgs)

}  // namespace te_praxis
