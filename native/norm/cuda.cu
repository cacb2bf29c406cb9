#include "native/common/cuda_epilogue.cuh"
#include "native/common/cuda_rows.cuh"
#include "native/norm/norm.h"

namespace te_praxis::cuda {
namespace {

// Elements that a thread holds. Backward also holds dy and two sums for each.
constexpr int kForwardElements = 32, kBackwardElements = 16;

// Makes the first pass over a row, and returns its mean, or 0 for RMSNorm.
template <DType kType, int kElements, class Read>
TE_PRAXIS_DEVICE float ReadMean(const NormArgs& a, RowPasses<kType, kElements> row,
                                const Pack<kType>* x, Read read) {
  float sum[1] = {};
  if (a.centre || row.fits()) {
    row.Pass(true, read, [&](int p, int) {
#pragma unroll
      for (int i = 0; i < kPack<kType>; ++i) sum[0] += x[p][i];
    });
  }
  if (!a.centre) return 0;
  TeamSum(sum);
  return sum[0] * Reciprocal(a.width);
}

template <DType kType>
__global__ void __launch_bounds__(kMaxTeam, 1) NormForwardKernel(NormArgs a, bool aligned) {
  constexpr int kN = kPack<kType>;
  const int64_t index = TeamIndex(), start = index * a.width, weights = index / a.rows * a.width;
  const RowPasses<kType, kForwardElements> row{
      index < a.groups * a.rows && !a.cast.idle(index / a.rows) ? int(a.width) : 0};
  Pack<kType> x[row.kPacks];
  auto read = [&](int p, int column) {
    x[p] = Pack<kType>::Read(a.x, start + column, row.width - column, aligned);
  };

  const float mean = ReadMean(a, row, x, read);
  float squares[1] = {};
  row.Pass(false, read, [&](int p, int column) {
#pragma unroll
    for (int i = 0; i < kN; ++i) {
      float centred = column + i < row.width ? x[p][i] - mean : 0;
      squares[0] += centred * centred;
    }
  });
  TeamSum(squares);
  const float rstd = rsqrtf(squares[0] * Reciprocal(a.width) + a.epsilon);

  Epilogue<kType> epilogue(a.cast, index / a.rows, a.groups);
  row.Pass(false, read, [&](int p, int column) {
    const int count = row.width - column;
    float gamma[kN], y[kN];
    ReadFloats(gamma, a.gamma, weights + column, count, aligned, 1);
    ReadFloats(y, a.beta, weights + column, count, aligned);
#pragma unroll
    for (int i = 0; i < kN; ++i) y[i] += (x[p][i] - mean) * rstd * gamma[i];
    epilogue.Write(y, a.y, start + column, count, aligned);
  });
  epilogue.Finish();
}

template <DType kType>
__global__ void __launch_bounds__(kMaxTeam, 1)
    NormBackwardKernel(NormArgs a, PartialSums sums, bool aligned) {
  constexpr int kN = kPack<kType>;
  using Row = RowPasses<kType, kBackwardElements>;
  const int64_t part = TeamIndex(), group = part / sums.parts, weights = group * a.width;
  const int64_t first_row = part % sums.parts;
  const float per_element = Reciprocal(a.width);
  float dgamma[Row::kPacks][kN] = {}, dbeta[Row::kPacks][kN] = {};

  // Every team makes the same number of trips, so that a warp's shuffles stay converged.
  for (int64_t trip = 0; trip < a.rows; trip += sums.parts) {
    const int64_t index = trip + first_row, start = (group * a.rows + index) * a.width;
    const Row row{group < a.groups && index < a.rows ? int(a.width) : 0};
    Pack<kType> x[Row::kPacks], dy[Row::kPacks];
    auto read = [&](int p, int column) {
      x[p] = Pack<kType>::Read(a.x, start + column, row.width - column, aligned);
      dy[p] = Pack<kType>::Read(a.dy, start + column, row.width - column, aligned);
    };

    const float mean = ReadMean(a, row, x, read);
    float moments[3] = {};
    row.Pass(false, read, [&](int p, int column) {
      float gamma[kN];
      ReadFloats(gamma, a.gamma, weights + column, row.width - column, aligned, 1);
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        float centred = column + i < row.width ? x[p][i] - mean : 0, scaled = dy[p][i] * gamma[i];
        moments[0] += centred * centred;
        moments[1] += scaled;
        moments[2] += scaled * centred;
      }
    });
    TeamSum(moments);
    const float rstd = rsqrtf(moments[0] * per_element + a.epsilon);
    const float shift = a.centre ? moments[1] * per_element : 0;
    const float slope = moments[2] * per_element * rstd;

    // The sums of a row that fits stay in registers until this team's last row.
    const bool reload = !row.fits(), save = reload || index + sums.parts >= a.rows;
    row.Pass(false, read, [&](int p, int column) {
      const int count = row.width - column;
      float dx[kN];
      ReadFloats(dx, a.gamma, weights + column, count, aligned, 1);
      if (reload) {
        ReadFloats(dgamma[p], sums.Row(part, 0), column, trip ? count : 0, aligned);
        ReadFloats(dbeta[p], sums.Row(part, 1), column, trip ? count : 0, aligned);
      }
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        float normed = (x[p][i] - mean) * rstd;
        dx[i] = (dy[p][i] * dx[i] - shift - normed * slope) * rstd;
        dgamma[p][i] += dy[p][i] * normed;
        dbeta[p][i] += dy[p][i];
      }
      Pack<kType>::Of(dx).Write(a.dx, start + column, count, aligned);
      if (save) {
        WriteFloats(dgamma[p], sums.Row(part, 0), column, count, aligned);
        WriteFloats(dbeta[p], sums.Row(part, 1), column, count, aligned);
      }
    });
  }
}

}  // namespace

LaunchError NormForward(const NormArgs& a, void* stream) {
  if (LaunchError error = StartEpilogue(a.cast, a.groups, stream)) return error;
  return WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return Launch(NormForwardKernel<kType>, TeamGrid(a.groups * a.rows, a.width, kForwardElements),
                  stream, a, Aligned<kType>(a.width, a.x, a.gamma, a.beta, a.y));
  });
}

LaunchError NormBackward(const NormArgs& a, void* stream) {
  const PartialSums sums(a.scratch, a.groups, a.rows, a.width);
  if (sums.parts == 0) return kScratchTooSmall;
  LaunchError error = WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return Launch(NormBackwardKernel<kType>,
                  TeamGrid(a.groups * sums.parts, a.width, kBackwardElements), stream, a, sums,
                  Aligned<kType>(a.width, a.x, a.gamma, a.dy, a.dx, sums.data));
  });
  return error ? error : sums.Finish(a.groups, a.dgamma, a.dbeta, stream);
}

}  // namespace te_praxis::cuda
