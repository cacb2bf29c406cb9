// A register-tiled product of small float32 matrices that are already in cache.
#pragma once
#include "native/common/simd.h"

namespace te_praxis::TE_PRAXIS_ISA {

// Twelve accumulators, three vectors of B and one of A fill sixteen registers. AVX-512 has twice
// as many.
constexpr int kGemmRows = kLanes == 16 ? 8 : 4;

// C[rows, columns] = A[rows, depth] B[depth, columns]. A's elements are broadcast one at a time,
// so either of its strides may be the short one, and nothing is ever transposed.
struct Gemm {
  int64_t rows;     // a multiple of kGemmRows
  int64_t columns;  // a multiple of kLanes
  int64_t depth;
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t b_row;
  float* c;
  int64_t c_row;
};

template <int kRows, int kVectors, bool kAccumulate>
TE_PRAXIS_INLINE void GemmTile(const Gemm& g, int64_t row, int64_t column) {
  const float *a = g.a + row * g.a_row, *b = g.b + column;
  float* c = g.c + row * g.c_row + column;
  Floats sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = kAccumulate ? Load(c + i * g.c_row + j * kLanes) : Floats{};
    }
  }
#pragma GCC unroll 2
  for (int64_t step = g.depth; step > 0; --step, a += g.a_step, b += g.b_row) {
    Floats panel[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) panel[j] = Load(b + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
      Floats factor = Splat(a[i * g.a_row]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * panel[j];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) Store(c + i * g.c_row + j * kLanes, sums[i][j]);
  }
}

// Not inlined: the tile needs every vector register.
template <int kVectors, bool kAccumulate>
__attribute__((noinline)) void GemmPanel(const Gemm g, int64_t column) {
  int64_t row = 0;
  if constexpr (kVectors < 3 && kGemmRows == 4) {  // taller tiles keep twelve sums in flight
    for (; row + 12 <= g.rows; row += 12) {
      GemmTile<6, kVectors, kAccumulate>(g, row, column);
      GemmTile<6, kVectors, kAccumulate>(g, row + 6, column);
    }
  }
  for (; row < g.rows; row += kGemmRows) GemmTile<kGemmRows, kVectors, kAccumulate>(g, row, column);
}

template <bool kAccumulate>
void Multiply(const Gemm& g) {
  int64_t column = 0;
  for (int64_t left; (left = (g.columns - column) / kLanes) > 0;) {
    if (left == 1) return GemmPanel<1, kAccumulate>(g, column);
    bool narrow = left == 2 || left == 4;
    narrow ? GemmPanel<2, kAccumulate>(g, column) : GemmPanel<3, kAccumulate>(g, column);
    column += (narrow ? 2 : 3) * kLanes;
  }
}

}  // namespace te_praxis::TE_PRAXIS_ISA
