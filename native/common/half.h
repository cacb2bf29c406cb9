// bfloat16 and float16 conversions in plain C++, rounding to nearest even.
#pragma once
#include "native/common/types.h"

namespace te_praxis {

template <class To, class From>
TE_PRAXIS_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

TE_PRAXIS_INLINE float FromBFloat16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

TE_PRAXIS_INLINE uint16_t ToBFloat16(float value) {
  uint32_t bits = BitCast<uint32_t>(value);
  return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

TE_PRAXIS_INLINE float FromFloat16(uint16_t bits) {
  uint32_t magnitude = bits & 0x7fff;
  uint32_t wide = magnitude >= 0x7c00   ? magnitude << 13 | 0x7f800000
                  : magnitude >= 0x0400 ? (magnitude << 13) + (112u << 23)
                                        : BitCast<uint32_t>(float(magnitude) * 0x1p-24f);
  return BitCast<float>(wide | uint32_t(bits & 0x8000) << 16);
}

TE_PRAXIS_INLINE uint16_t ToFloat16(float value) {
  uint32_t bits = BitCast<uint32_t>(value), magnitude = bits & 0x7fffffff, narrow;
  if (magnitude >= 0x47800000) {
    narrow = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude >= 0x38800000) {
    narrow = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  } else {  // Floats next to 0.5 are spaced as float16 subnormals are, so the sum does the rounding.
    narrow = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - 0x3f000000;
  }
  return narrow | (bits >> 16 & 0x8000);
}

}  // namespace te_praxis
