#include "native/common/cuda_rows.cuh"
#include "native/gather/gather.h"

namespace te_praxis::cuda {
namespace {

constexpr int kThreads = 256;

// A thread makes one pack of y.
template <DType kType>
__global__ void __launch_bounds__(kThreads) GatherRowsKernel(GatherArgs a, bool aligned) {
  constexpr int kN = kPack<kType>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x, packs = CeilDiv(a.width, kN);
  const int64_t target = thread / packs;
  if (target >= a.groups * a.targets) return;
  const int column = thread % packs * kN, count = a.width - column;
  float sum[kN] = {};
#pragma unroll 2
  for (int choice = 0; choice < a.choices; ++choice) {
    const int64_t source = a.Source(target, choice);
    const auto x = Pack<kType>::Read(a.x, source + column, source < 0 ? 0 : count, aligned);
    const float weight = source < 0 ? 0 : a.Weight(target, choice);
#pragma unroll
    for (int i = 0; i < kN; ++i) sum[i] += weight * x[i];
  }
  Pack<kType>::Of(sum).Write(a.y, target * a.width + column, count, aligned);
}

// A team makes one dot product.
template <DType kType>
__global__ void __launch_bounds__(kMaxTeam) GatherDotsKernel(GatherArgs a, bool aligned) {
  const int64_t target = TeamIndex() / a.choices;
  const bool real = target < a.groups * a.targets;
  const int64_t source = real ? a.Source(target, TeamIndex() % a.choices) : -1;
  const RowPasses<kType, 2 * kPack<kType>> row{source < 0 ? 0 : int(a.width)};
  Pack<kType> x[row.kPacks], other[row.kPacks];
  auto read = [&](int p, int column) {
    x[p] = Pack<kType>::Read(a.x, source + column, row.width - column, aligned);
    other[p] = Pack<kType>::Read(a.other, target * a.width + column, row.width - column, aligned);
  };
  float sum[1] = {};
  row.Pass(true, read, [&](int p, int) {
#pragma unroll
    for (int i = 0; i < kPack<kType>; ++i) sum[0] += x[p][i] * other[p][i];
  });
  TeamSum(sum);
  if (real && threadIdx.x == 0) a.dots[TeamIndex()] = sum[0];
}

}  // namespace

LaunchError GatherRows(const GatherArgs& a, void* stream) {
  return WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    Grid grid{CeilDiv(a.groups * a.targets * CeilDiv(a.width, kPack<kType>), kThreads),
              dim3(kThreads)};
    return Launch(GatherRowsKernel<kType>, grid, stream, a, Aligned<kType>(a.width, a.x, a.y));
  });
}

LaunchError GatherDots(const GatherArgs& a, void* stream) {
  return WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return Launch(GatherDotsKernel<kType>,
                  TeamGrid(a.groups * a.targets * a.choices, a.width, 2 * kPack<kType>), stream, a,
                  Aligned<kType>(a.width, a.x, a.other));
  });
}

}  // namespace te_praxis::cuda
