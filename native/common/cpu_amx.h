// A square of 32 by 32 sums in AMX's tiles. Tiles 0 to 3 hold it, 4 and 5 hold A, and 6 and 7 hold
// B.
#pragma once
#include "native/common/x86_bfloat16.h"

namespace te_praxis::TE_PRAXIS_ISA {

constexpr int kTileSide = 16, kTileWords = kTileSide * kTileSide, kSquareSide = 2 * kTileSide;

// Lets this thread use tiles for as long as it lives. Configuring them is too slow to repeat.
class TileScope {
 public:
  explicit TileScope(bool needed) : needed_(needed) {
    if (needed_) ConfigureTiles();
  }
  ~TileScope() {
    if (needed_) ReleaseTiles();
  }

 private:
  const bool needed_;
};

TE_PRAXIS_INLINE void ZeroSquare() {
  ZeroTile<0>();
  ZeroTile<1>();
  ZeroTile<2>();
  ZeroTile<3>();
}

TE_PRAXIS_INLINE void LoadSquare(const float* from, int64_t row) {
  LoadTile<0>(from, row);
  LoadTile<1>(from + kTileSide, row);
  LoadTile<2>(from + kTileSide * row, row);
  LoadTile<3>(from + kTileSide * row + kTileSide, row);
}

TE_PRAXIS_INLINE void StoreSquare(float* to, int64_t row) {
  StoreTile<0>(to, row);
  StoreTile<1>(to + kTileSide, row);
  StoreTile<2>(to + kTileSide * row, row);
  StoreTile<3>(to + kTileSide * row + kTileSide, row);
}

// Two tiles of pairs: the upper and lower of A, or the left and right of B.
struct TilePair {
  const float *first, *second;
  int64_t row;
};

// Each tile is loaded just before its first use, so that the loads overlap the products.
template <bool kStreamB>
TE_PRAXIS_INLINE void AddToSquare(TilePair a, TilePair b) {
  LoadTile<4>(a.first, a.row);
  kStreamB ? StreamTile<6>(b.first, b.row) : LoadTile<6>(b.first, b.row);
  AddTileProduct<0, 4, 6>();
  kStreamB ? StreamTile<7>(b.second, b.row) : LoadTile<7>(b.second, b.row);
  AddTileProduct<1, 4, 7>();
  LoadTile<5>(a.second, a.row);
  AddTileProduct<2, 5, 6>();
  AddTileProduct<3, 5, 7>();
}

}  // namespace te_praxis::TE_PRAXIS_ISA
