// The instructions that a whole warp executes together, with the PTX manual's register layouts.
#pragma once
#include "native/common/types.h"

namespace emulator {

uint32_t ShuffleXor(uint32_t value, int gap);
uint32_t Ballot(bool predicate);

// ldmatrix.x4, given the row that this lane has read.
void DistributeMatrices(const uint32_t (&row)[4], bool transpose, uint32_t (&result)[4]);

// mma.m16n8k16.
void Mma(te_praxis::DType dtype, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace emulator
