// Rotates pairs of features by each token's angles. Backward is the inverse rotation.
#pragma once
#include "native/common/cpu_job.h"

namespace te_praxis {

struct RopeArgs {
  DType dtype;
  int64_t tokens, heads, pairs;
  bool interleaved;        // pairs are (2i, 2i + 1), not (i, i + pairs)
  float direction;         // -1 rotates back
  const void* x;           // [tokens, heads, 2 * pairs]
  const float *cos, *sin;  // [tokens, pairs]
  void* y;
};

TE_PRAXIS_DECLARE_KERNEL(Rope, RopeArgs)

}  // namespace te_praxis
