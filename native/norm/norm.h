// LayerNorm and RMSNorm over the last dimension. Backward recomputes the row statistics, which
// costs no memory traffic.
#pragma once
#include "native/common/cpu_job.h"

namespace te_praxis {

struct NormArgs {
  DType dtype;
  int64_t groups, rows, width;  // rows in each group
  bool centre;                  // subtract the mean, as LayerNorm does
  float epsilon;
  const void* x;
  const float *gamma, *beta;  // [groups, width], or null
  void* y;
  Cast cast;  // of y
  const void* dy;
  void* dx;
  float *dgamma, *dbeta;  // [groups, width], or null
  Scratch scratch;
};

TE_PRAXIS_DECLARE_KERNEL(NormForward, NormArgs)
TE_PRAXIS_DECLARE_KERNEL(NormBackward, NormArgs)

}  // namespace te_praxis
