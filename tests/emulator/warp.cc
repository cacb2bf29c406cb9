#include "tests/emulator/warp.h"

#include "native/common/half.h"
#include "tests/emulator/fibers.h"

namespace emulator {
namespace {

using namespace te_praxis;

uint16_t Half(uint32_t word, int which) { return word >> 16 * which; }

// Replaces each lane's four words of a and two of b by its four elements of the product.
template <DType kType>
void MultiplyFragments(LaneWords* lanes) {
  auto widen = [](uint16_t x) {
    return kType == DType::kBFloat16 ? FromBFloat16(x) : FromFloat16(x);
  };
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < 4; ++i) {
        a[group + i % 2 * 8][pair + i / 2 * 8 + half] = widen(Half(lanes[lane][i], half));
      }
      for (int i = 0; i < 2; ++i)
        b[pair + i * 8 + half][group] = widen(Half(lanes[lane][4 + i], half));
    }
  }
  for (int row = 0; row < 16; ++row) {
    float sums[8] = {};
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      lanes[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2] = BitCast<uint32_t>(sums[column]);
    }
  }
}

}  // namespace

uint32_t ShuffleXor(uint32_t value, int gap) {
  const LaneWords own{value};
  const int lane = Lane();
  return Exchange(own)[lane ^ gap][0];
}

uint32_t Ballot(bool predicate) {
  const LaneWords own{predicate}, *lanes = Exchange(own);
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane][0] << lane;
  return votes;
}

void DistributeMatrices(const uint32_t (&row)[4], bool transpose, uint32_t (&result)[4]) {
  const LaneWords own{row[0], row[1], row[2], row[3]}, *rows = Exchange(own);
  const int group = Lane() / 4, pair = Lane() % 4;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    auto element = [&](int r) -> uint32_t { return Half(rows[r][group / 2], group % 2); };
    result[matrix] =
        transpose ? element(2 * pair) | element(2 * pair + 1) << 16 : rows[group][pair];
  }
}

void Mma(DType dtype, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const LaneWords own{a[0], a[1], a[2], a[3], b0, b1};
  const LaneWords* products =
      Exchange(own, dtype == DType::kBFloat16 ? MultiplyFragments<DType::kBFloat16>
                                              : MultiplyFragments<DType::kFloat16>);
  for (int i = 0; i < 4; ++i) c[i] += BitCast<float>(products[Lane()][i]);
}

}  // namespace emulator
