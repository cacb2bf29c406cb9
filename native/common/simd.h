// Float vectors as wide as this build's instruction set, and their arithmetic.
#pragma once
#include "native/common/half.h"

namespace te_praxis::TE_PRAXIS_ISA {

#if defined(__AVX512F__) || defined(TE_PRAXIS_EMULATE_BFLOAT16)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

// Not memcpy, with which GCC keeps a tile's sums on the stack between loops.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector = Floats>
TE_PRAXIS_INLINE Vector Load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->value;
}

TE_PRAXIS_INLINE void Store(void* to, Floats v) { static_cast<Unaligned<Floats>*>(to)->value = v; }

// Subtracting zero is exact, so the compiler drops it; adding zero is not, for -0.
TE_PRAXIS_INLINE Floats Splat(float value) { return value - Floats{}; }

TE_PRAXIS_INLINE Ints LaneIndex() {
  Ints index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index;
}

// Lanes of `first` and then of `second`, by their index.
TE_PRAXIS_INLINE Floats Shuffle(Floats first, Floats second, Ints index) {
#ifdef __clang__
  Floats v;
  for (int i = 0; i < kLanes; ++i) v[i] = (index[i] < kLanes ? first : second)[index[i] % kLanes];
  return v;
#else
  return __builtin_shuffle(first, second, index);
#endif
}

TE_PRAXIS_INLINE float Sum(Floats v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

TE_PRAXIS_INLINE float Largest(Floats v) {
  float largest = v[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = Max(largest, v[lane]);
  return largest;
}

TE_PRAXIS_INLINE bool All(Ints mask) {
  int32_t all = -1;
  for (int lane = 0; lane < kLanes; ++lane) all &= mask[lane];
  return all;
}

// Transposes a square of kLanes rows, whose starts are `from_row` and `to_row` floats apart.
TE_PRAXIS_INLINE void Transpose(const float* from, int64_t from_row, float* to, int64_t to_row) {
  const Ints low = LaneIndex() / 2 + LaneIndex() % 2 * kLanes, high = low + kLanes / 2;
  Floats rows[kLanes], mixed[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = Load(from + i * from_row);
  // Each round interleaves the two halves, which rotates the bits of an element's index by one.
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      mixed[i] = Shuffle(rows[i / 2], rows[i / 2 + kLanes / 2], i % 2 ? high : low);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) Store(to + i * to_row, rows[i]);
}

// As Max(Splat(least), x), which GCC makes into a comparison and a blend when `least` is a
// constant.
TE_PRAXIS_INLINE Floats AtLeast(float least, Floats x) {
#if defined(__AVX2__) && !defined(TE_PRAXIS_EMULATE_BFLOAT16)
  asm("vmaxps %0, %1, %0" : "+v"(x) : "v"(Splat(least)));
  return x;
#else
  return Max(Splat(least), x);
#endif
}

// For x <= 88. Exactly 0 from -88 down, so that masked positions contribute nothing. NaN stays NaN.
// The relative error is about 2e-7 near 0, and grows with |x| as the rounding of x itself does.
TE_PRAXIS_INLINE Floats ExpOfBounded(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  x = AtLeast(-88.f, x);
  const Floats rounded = x * kLog2E + kRounder, r = x * kLog2E + (kRounder - rounded);
  // A minimax fit of 2^r for |r| <= 1/2, within 1e-7.
  const Floats high = (r * 0.00132647352f + 0.00967151754f) * r + 0.0555073377f;
  const Floats fraction = ((high * r + 0.24022242f) * r + 0.693146978f) * r + 1.f;
  return fraction * BitCast<Floats>(BitCast<Bits>(rounded) << 23);
}

TE_PRAXIS_INLINE Floats Exp(Floats x) { return ExpOfBounded(Min(Splat(88.f), x)); }

// Makes each x into cap * tanh(x / cap), in whole vectors. No result depends on the other values.
inline void Cap(float* values, int64_t count, float cap) {
  const float inverse = 1 / cap;
  auto is_near_zero = [=](Floats x) {
    return BitCast<Floats>(BitCast<Bits>(x) & 0x7fffffff) < cap / 2;
  };
  // A minimax fit for |x| < cap / 2, within 2e-8. Most logits are there.
  auto near_zero = [=](Floats x) {
    const Floats ratio = x * inverse, s = ratio * ratio;
    return (((s * 0.0172413637f - 0.0530454407f) * s + 0.133258783f) * s - 0.333331439f) * (s * x) +
           x;
  };
  Ints near = ~Ints{};
  for (int64_t i = 0; i < count; i += kLanes) near &= is_near_zero(Load(values + i));
  const bool all_near_zero = All(near);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = Load(values + i);
    Floats capped = near_zero(x);
    if (!all_near_zero) {
      const Floats far = cap * (1.f - 2.f / (Exp(2 * inverse * x) + 1.f));
      capped = is_near_zero(x) ? capped : far;
    }
    Store(values + i, capped);
  }
}

TE_PRAXIS_INLINE Floats Reciprocal(Floats x) { return 1.f / x; }

}  // namespace te_praxis::TE_PRAXIS_ISA
