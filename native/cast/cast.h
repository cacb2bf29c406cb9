// The FP8 epilogue on its own.
#pragma once
#include "native/common/cpu_job.h"

namespace te_praxis {

struct CastArgs {
  DType dtype;
  int64_t groups, size;  // elements in each group
  const void* x;
  void* y;
  Cast cast;
};

TE_PRAXIS_DECLARE_KERNEL(CastToFloat8, CastArgs)

}  // namespace te_praxis
