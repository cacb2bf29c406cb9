#include "native/common/cpu_kernel.h"
#include "native/softmax/softmax.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

void Normalise(float* __restrict x, const uint8_t* __restrict mask, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i) x[i] *= scale;
  if (mask) {
    for (int64_t i = 0; i < count; ++i) x[i] = mask[i] ? x[i] : -kInfinity;
  }
  Fill(x + count, Padded(count) - count, -kInfinity);

  Floats peaks = Splat(-kInfinity), sums{};
  for (int64_t i = 0; i < count; i += kLanes) peaks = Max(peaks, Load(x + i));
  float peak = Largest(peaks);
  if (peak == -kInfinity) peak = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats weight = ExpOfBounded(Load(x + i) - peak);
    Store(x + i, weight);
    sums += weight;
  }
  float sum = Sum(sums), inverse = sum == 0 ? 0 : 1 / sum;
  for (int64_t i = 0; i < count; i += kLanes) Store(x + i, Load(x + i) * inverse);
}

}  // namespace

CpuJob* SoftmaxForward(const SoftmaxArgs& a, int64_t) {
  RowParts split(1, a.all_rows(), a.width);
  return MakeJob({split.tasks, Padded(a.width)}, [=](int64_t task, JobMemory memory) {
    float* x = memory.worker;
    for (int64_t row = split.begin(task), end = split.end(task); row < end; ++row) {
      int64_t visible = a.Visible(row);
      ReadRow(a.dtype, a.x, row * a.width, visible, x);
      Normalise(x, a.MaskRow(row), visible, a.scale);
      Fill(x + visible, a.width - visible, 0);
      WriteRow(a.dtype, a.y, row * a.width, a.width, x);
    }
  });
}

CpuJob* SoftmaxBackward(const SoftmaxArgs& a, int64_t) {
  RowParts split(1, a.all_rows(), a.width);
  return MakeJob({split.tasks, 2 * Padded(a.width)}, [=](int64_t task, JobMemory memory) {
    float *y = memory.worker, *dy = y + Padded(a.width);
    for (int64_t row = split.begin(task), end = split.end(task); row < end; ++row) {
      ReadRow(a.dtype, a.y, row * a.width, a.width, y);
      ReadRow(a.dtype, a.dy, row * a.width, a.width, dy);
      Floats sums{};
      for (int64_t i = 0; i < a.width; i += kLanes) sums += Load(y + i) * Load(dy + i);
      float expected = Sum(sums);
      for (int64_t i = 0; i < a.width; i += kLanes) {
        Store(dy + i, (Load(dy + i) - expected) * Load(y + i) * a.scale);
      }
      WriteRow(a.dtype, a.dx, row * a.width, a.width, dy);
    }
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
