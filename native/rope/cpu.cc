#include "native/common/cpu_kernel.h"
#include "native/rope/cpu_rotate.h"
#include "native/rope/rope.h"

namespace te_praxis::TE_PRAXIS_ISA {

CpuJob* Rope(const RopeArgs& a, int64_t) {
  const int64_t width = a.heads * a.pairs * 2;
  RowParts split(1, a.tokens, width);
  return MakeJob({split.tasks, Padded(width)}, [=](int64_t task, JobMemory memory) {
    float* x = memory.worker;
    auto rotate = a.interleaved ? Rotate<2> : Rotate<1>;
    for (int64_t token = split.begin(task), end = split.end(task); token < end; ++token) {
      ReadRow(a.dtype, a.x, token * width, width, x);
      const float *cos = a.cos + token * a.pairs, *sin = a.sin + token * a.pairs;
      for (int64_t head = 0; head < width; head += 2 * a.pairs) {
        rotate(x + head, cos, sin, a.direction, a.pairs);
      }
      WriteRow(a.dtype, a.y, token * width, width, x);
    }
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
