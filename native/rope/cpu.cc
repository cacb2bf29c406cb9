#include "native/common/cpu_kernel.h"
#include "native/rope/rope.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

// Pair i is elements i * kStep and i * kStep + gap.
template <int kStep>
void Rotate(const float* __restrict x, const float* __restrict cos, const float* __restrict sin,
            float direction, int64_t pairs, float* __restrict y) {
  const int64_t gap = kStep == 1 ? pairs : 1;
#pragma GCC ivdep
  for (int64_t i = 0; i < pairs; ++i) {
    float first = x[i * kStep], second = x[i * kStep + gap], sine = sin[i] * direction;
    y[i * kStep] = first * cos[i] - second * sine;
    y[i * kStep + gap] = second * cos[i] + first * sine;
  }
}

}  // namespace

CpuJob* Rope(const RopeArgs& a, int64_t) {
  const int64_t width = a.heads * a.pairs * 2;
  RowParts split(1, a.tokens, width);
  return MakeJob({split.tasks, 2 * Padded(width)}, [=](int64_t task, JobMemory memory) {
    float *x = memory.worker, *y = x + Padded(width);
    auto rotate = a.interleaved ? Rotate<2> : Rotate<1>;
    for (int64_t token = split.begin(task), end = split.end(task); token < end; ++token) {
      ReadRow(a.dtype, a.x, token * width, width, x);
      const float *cos = a.cos + token * a.pairs, *sin = a.sin + token * a.pairs;
      for (int64_t head = 0; head < width; head += 2 * a.pairs) {
        rotate(x + head, cos, sin, a.direction, a.pairs, y + head);
      }
      WriteRow(a.dtype, a.y, token * width, width, y);
    }
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
