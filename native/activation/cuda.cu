#include "native/common/cuda_epilogue.cuh"
#include "native/common/cuda_rows.cuh"
// functions.h builds on the arithmetic above.
#include "native/activation/functions.h"

namespace te_praxis::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 8;  // where no sums over rows set the number

// A thread owns one pack of columns, in the rows part, part + parts, and so on, of one group.
template <DType kType>
struct Columns {
  static constexpr int kN = kPack<kType>;

  static Grid Cover(const ActivationArgs& a, int64_t parts) {
    return {CeilDiv(a.groups * parts * CeilDiv(a.width, kN), kThreads), dim3(kThreads)};
  }

  TE_PRAXIS_DEVICE Columns(const ActivationArgs& a, int64_t parts, bool aligned) {
    const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                  packs = CeilDiv(a.width, kN);
    part = thread / packs;
    column = thread % packs * kN;
    group = part / parts;
    count = group < a.groups && !a.cast.idle(group) ? a.width - column : 0;
    begin = group * a.rows + part % parts;
    end = count ? (group + 1) * a.rows : 0;
    ReadFloats(bias, a.bias, group * a.width + column, count, aligned);
    // An absent `up` reads as zeros, so a bias of 1 leaves the product unchanged.
    ReadFloats(up_bias, a.up_bias, group * a.width + column, count, aligned, a.up ? 0 : 1);
  }

  int64_t group, part, begin, end;
  int column, count;
  float bias[kN], up_bias[kN];
};

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    ActivationForwardKernel(ActivationArgs a, int64_t parts, bool aligned) {
  const Columns<kType> c(a, parts, aligned);
  Epilogue<kType> epilogue(a.cast, c.group, a.groups);
#pragma unroll 1
  for (int64_t row = c.begin; row < c.end; row += parts) {
    const int64_t offset = row * a.width + c.column;
    const auto x = Pack<kType>::Read(a.x, offset, c.count, aligned);
    const auto up = Pack<kType>::Read(a.up, offset, a.up ? c.count : 0, aligned);
    const float scale = a.row_scale ? a.row_scale[row] : 1;
    float y[c.kN];
    WithActivation(a.activation, [&](auto activate) {
#pragma unroll
      for (int i = 0; i < c.kN; ++i) y[i] = activate(x[i] + c.bias[i]).value;
    });
#pragma unroll
    for (int i = 0; i < c.kN; ++i) y[i] *= (up[i] + c.up_bias[i]) * scale;
    epilogue.Write(y, a.y, offset, c.count, aligned);
  }
  epilogue.Finish();
}

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    ActivationBackwardKernel(ActivationArgs a, PartialSums sums, bool aligned) {
  const Columns<kType> c(a, sums.parts, aligned);
  Epilogue<kType> epilogue(a.cast, c.group, a.groups);
  float dbias[c.kN] = {}, dup_bias[c.kN] = {};
#pragma unroll 1
  for (int64_t row = c.begin; row < c.end; row += sums.parts) {
    const int64_t offset = row * a.width + c.column;
    const auto x = Pack<kType>::Read(a.x, offset, c.count, aligned);
    const auto dy = Pack<kType>::Read(a.dy, offset, c.count, aligned);
    const auto up = Pack<kType>::Read(a.up, offset, a.up ? c.count : 0, aligned);
    const float scale = a.row_scale ? a.row_scale[row] : 1;
    float dx[c.kN], dup[c.kN];
    WithActivation(a.activation, [&](auto activate) {
#pragma unroll
      for (int i = 0; i < c.kN; ++i) {
        Activated<float> f = activate(x[i] + c.bias[i]);
        dx[i] = f.slope;
        dup[i] = f.value;
      }
    });
#pragma unroll
    for (int i = 0; i < c.kN; ++i) {
      dbias[i] += dx[i] *= dy[i] * scale * (up[i] + c.up_bias[i]);
      dup_bias[i] += dup[i] *= dy[i] * scale;
    }
    epilogue.Write(dx, a.dx, offset, c.count, aligned);
    if (a.up) epilogue.Write(dup, a.dup, offset, c.count, aligned);
  }
  epilogue.Finish();
  if (a.dbias && c.count) WriteFloats(dbias, sums.Row(c.part, 0), c.column, c.count, aligned);
  if (a.dup_bias && c.count) WriteFloats(dup_bias, sums.Row(c.part, 1), c.column, c.count, aligned);
}

}  // namespace

LaunchError ActivationForward(const ActivationArgs& a, void* stream) {
  if (LaunchError error = StartEpilogue(a.cast, a.groups, stream)) return error;
  const int64_t parts = CeilDiv(a.rows, kRowsPerThread);
  return WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return Launch(ActivationForwardKernel<kType>, Columns<kType>::Cover(a, parts), stream, a, parts,
                  Aligned<kType>(a.width, a.x, a.up, a.bias, a.up_bias, a.y));
  });
}

LaunchError ActivationBackward(const ActivationArgs& a, void* stream) {
  if (LaunchError error = StartEpilogue(a.cast, a.groups, stream)) return error;
  PartialSums sums(a.scratch, a.groups, a.rows, a.width);
  if (!a.dbias && !a.dup_bias) sums.parts = CeilDiv(a.rows, kRowsPerThread);
  if (sums.parts == 0) return kScratchTooSmall;
  LaunchError error = WithType(a.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return Launch(
        ActivationBackwardKernel<kType>, Columns<kType>::Cover(a, sums.parts), stream, a, sums,
        Aligned<kType>(a.width, a.x, a.up, a.bias, a.up_bias, a.dy, a.dx, a.dup, sums.data));
  });
  return error ? error : sums.Finish(a.groups, a.dbias, a.dup_bias, stream);
}

}  // namespace te_praxis::cuda
