// The bfloat16 instructions of AVX-512 and AMX. As assembly they need no compiler flags, so the
// AVX-512 build holds them, and `ActiveInstructionSet` says whether they may run.
//
// A pair is two bfloat16 values in the place of one float. Products are summed in float32.
#pragma once
#include "native/common/simd.h"

#ifdef TE_PRAXIS_EMULATE_BFLOAT16
#include "tests/emulator/host_bfloat16.h"
#else

#ifdef __AVX512F__
#define TE_PRAXIS_AVX512(...) asm volatile(__VA_ARGS__)
#else
#define TE_PRAXIS_AVX512(...) __builtin_trap()  // other builds never choose these
#endif

namespace te_praxis::TE_PRAXIS_ISA {

// Adds to each lane the dot product of its pairs.
TE_PRAXIS_INLINE Floats AddDotProducts(Floats sums, Bits a, Bits b) {
  TE_PRAXIS_AVX512("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The floats of both vectors, in order, as bfloat16. It rounds to even, and subnormals to zero.
TE_PRAXIS_INLINE Floats Narrow(Floats first, Floats second) {
  Floats values;
  TE_PRAXIS_AVX512("vcvtne2ps2bf16 %2, %1, %0" : "=v"(values) : "v"(second), "v"(first));
  return values;
}

// Makes each of AMX's eight tiles 16 rows of 16 floats or pairs, until `ReleaseTiles`.
TE_PRAXIS_INLINE void ConfigureTiles() {
  alignas(64) static constexpr struct {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  static_assert(sizeof kShapes == 64);
  TE_PRAXIS_AVX512("ldtilecfg %0" ::"m"(kShapes));
}

TE_PRAXIS_INLINE void ReleaseTiles() { TE_PRAXIS_AVX512("tilerelease"); }

template <int kTile>
TE_PRAXIS_INLINE void ZeroTile() {
  TE_PRAXIS_AVX512("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
TE_PRAXIS_INLINE void LoadTile(const float* from, int64_t row) {
  TE_PRAXIS_AVX512("tileloadd (%1,%2,4), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(row) : "memory");
}

// For words that pass by once, and should not push others out of the first-level cache.
template <int kTile>
TE_PRAXIS_INLINE void StreamTile(const float* from, int64_t row) {
  TE_PRAXIS_AVX512("tileloaddt1 (%1,%2,4), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(row) : "memory");
}

template <int kTile>
TE_PRAXIS_INLINE void StoreTile(float* to, int64_t row) {
  TE_PRAXIS_AVX512("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(kTile), "r"(to), "r"(row) : "memory");
}

// C[i, j] += the sum over k of the dot product of the pairs A[i, k] and B[k, j].
template <int kC, int kA, int kB>
TE_PRAXIS_INLINE void AddTileProduct() {
  TE_PRAXIS_AVX512("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
}

}  // namespace te_praxis::TE_PRAXIS_ISA
#undef TE_PRAXIS_AVX512
#endif
