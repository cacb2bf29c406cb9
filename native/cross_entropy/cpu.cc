#include "native/common/cpu_kernel.h"
#include "native/cross_entropy/cross_entropy.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

// Calls visit(row, z) for a task's rows. The padding of z is 0.
template <class Visit>
CpuJob* OverRows(const CrossEntropyArgs& a, Visit visit) {
  RowParts split(a.groups, a.rows, a.width);
  return MakeJob({split.tasks, 2 * Padded(a.width)}, [=](int64_t task, JobMemory memory) {
    float *z = memory.worker, *bias = z + Padded(a.width);
    const int64_t width = a.width;
    ReadWeights(a.bias, split.group(task), width, 0, bias);
    for (int64_t row = split.begin(task), end = split.end(task); row < end; ++row) {
      ReadRow(a.dtype, a.logits, row * width, width, z);
      for (int64_t i = 0; a.bias && i < width; i += kLanes) {
        Store(z + i, Load(z + i) + Load(bias + i));
      }
      if (a.cap > 0) Cap(z, width, a.cap);
      visit(row, z);
    }
  });
}

}  // namespace

CpuJob* CrossEntropyStatistics(const CrossEntropyArgs& a, int64_t) {
  return OverRows(a, [a](int64_t row, float* z) {
    const int64_t width = a.width, label = a.labels[row];
    Floats total{}, mass{}, peaks = Splat(-kInfinity);
    Fill(z + width, Padded(width) - width, -kInfinity);
    for (int64_t i = 0; i < width; i += kLanes) peaks = Max(peaks, Load(z + i));
    const float peak = Largest(peaks), base = peak == -kInfinity ? 0 : peak;
    Floats argmax = Splat(width - 1), columns = __builtin_convertvector(LaneIndex(), Floats);
    for (int64_t i = 0; i < width; i += kLanes, columns += float{kLanes}) {
      mass += ExpOfBounded(Load(z + i) - base);
      total += columns < float(width) ? Load(z + i) - base : Floats{};
      argmax = Load(z + i) == peak ? Min(argmax, columns) : argmax;
    }
    const float picked = label >= 0 && label < width ? z[label] : 0;
    a.statistics[row] = {peak, Sum(mass), picked, Sum(total), -Largest(-argmax)};
  });
}

CpuJob* CrossEntropyGradient(const CrossEntropyArgs& a, int64_t) {
  return OverRows(a, [a](int64_t row, float* z) {
    const RowCoefficients c = a.coefficients[row];
    const int32_t width = a.width, label = a.labels[row];
    const float inverse_cap = a.cap > 0 ? 1 / a.cap : 0;
    Ints columns = LaneIndex();
    for (int32_t i = 0; i < width; i += kLanes, columns += kLanes) {
      Floats target = columns == label ? Splat(c.label + c.uniform) : Splat(c.uniform);
      Floats dz = c.probability * ExpOfBounded(Load(z + i) - c.peak) - target;
      Floats tanh = Load(z + i) * inverse_cap;
      Store(z + i, inverse_cap > 0 ? dz * (1.f - tanh * tanh) : dz);
    }
    WriteRow(a.dtype, a.dlogits, row * width, width, z);
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
