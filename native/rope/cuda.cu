#include "native/common/cuda_kernel.cuh"
#include "native/rope/rope.h"

namespace te_praxis::cuda {
namespace {

constexpr int kThreads = 256;

// A thread rotates two packs: side by side if pairs are interleaved, half a head apart if not.
template <DType kType, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) RopeKernel(RopeArgs a, bool aligned) {
  constexpr int kN = kPack<kType>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t packs = CeilDiv(a.pairs, kN), head = thread / packs, token = head / a.heads;
  if (token >= a.tokens) return;
  const int pair = thread % packs * kN, pairs = a.pairs - pair;
  const int64_t first = head * 2 * a.pairs + (kInterleaved ? 2 * pair : pair);
  const int64_t offsets[2] = {first, first + (kInterleaved ? kN : a.pairs)};
  const int counts[2] = {kInterleaved ? 2 * pairs : pairs, kInterleaved ? 2 * pairs - kN : pairs};

  Pack<kType> x[2];
#pragma unroll
  for (int p = 0; p < 2; ++p) x[p] = Pack<kType>::Read(a.x, offsets[p], counts[p], aligned);
  float cos[kN], sin[kN], y[2 * kN];
  ReadFloats(cos, a.cos, token * a.pairs + pair, pairs, aligned);
  ReadFloats(sin, a.sin, token * a.pairs + pair, pairs, aligned);
#pragma unroll
  for (int i = 0; i < kN; ++i) {
    const int u = kInterleaved ? 2 * i : i, v = kInterleaved ? 2 * i + 1 : kN + i;
    const float xu = x[u / kN][u % kN], xv = x[v / kN][v % kN], sine = sin[i] * a.direction;
    y[u] = xu * cos[i] - xv * sine;
    y[v] = xv * cos[i] + xu * sine;
  }
#pragma unroll
  for (int p = 0; p < 2; ++p)
    Pack<kType>::Of(y + p * kN).Write(a.y, offsets[p], counts[p], aligned);
}

}  // namespace

LaunchError Rope(const RopeArgs& a, void* stream) {
  return WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    Grid grid{CeilDiv(a.tokens * a.heads * CeilDiv(a.pairs, kPack<kType>), kThreads),
              dim3(kThreads)};
    return Launch(a.interleaved ? RopeKernel<kType, true> : RopeKernel<kType, false>, grid, stream,
                  a, Aligned<kType>(a.pairs, a.x, a.cos, a.sin, a.y));
  });
}

}  // namespace te_praxis::cuda
