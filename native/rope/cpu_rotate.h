// RoPE on one head, for its own kernel and for the norms that apply it.
#pragma once
#include "native/common/types.h"

namespace te_praxis::TE_PRAXIS_ISA {

// Rotates in place; a `direction` of -1 rotates back. Pair i is elements i * kStep and
// i * kStep + gap.
template <int kStep>
void Rotate(float* __restrict x, const float* __restrict cos, const float* __restrict sin,
            float direction, int64_t pairs) {
  const int64_t gap = kStep == 1 ? pairs : 1;
#pragma GCC ivdep
  for (int64_t i = 0; i < pairs; ++i) {
    const float first = x[i * kStep], second = x[i * kStep + gap], sine = sin[i] * direction;
    x[i * kStep] = first * cos[i] - second * sine;
    x[i * kStep + gap] = second * cos[i] + first * sine;
  }
}

}  // namespace te_praxis::TE_PRAXIS_ISA
