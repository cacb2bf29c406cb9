#include "native/common/cpu_kernel.h"
#include "native/gather/gather.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

// Calls visit(target, two rows of working memory).
template <class Visit>
CpuJob* OverTargets(const GatherArgs& a, Visit visit) {
  RowParts split(a.groups, a.targets, a.width);
  return MakeJob({split.tasks, 2 * Padded(a.width)}, [=](int64_t task, JobMemory memory) {
    for (int64_t target = split.begin(task), end = split.end(task); target < end; ++target) {
      visit(target, memory.worker, memory.worker + Padded(a.width));
    }
  });
}

}  // namespace

CpuJob* GatherRows(const GatherArgs& a, int64_t) {
  return OverTargets(a, [a](int64_t target, float* row, float* sum) {
    Fill(sum, Padded(a.width), 0);
    for (int64_t choice = 0; choice < a.choices; ++choice) {
      const int64_t source = a.Source(target, choice);
      if (source < 0) continue;
      ReadRow(a.dtype, a.x, source, a.width, row);
      const float weight = a.Weight(target, choice);
      for (int64_t i = 0; i < a.width; i += kLanes)
        Store(sum + i, Load(sum + i) + weight * Load(row + i));
    }
    WriteRow(a.dtype, a.y, target * a.width, a.width, sum);
  });
}

CpuJob* GatherDots(const GatherArgs& a, int64_t) {
  return OverTargets(a, [a](int64_t target, float* row, float* other) {
    ReadRow(a.dtype, a.other, target * a.width, a.width, other);
    for (int64_t choice = 0; choice < a.choices; ++choice) {
      Floats sum{};
      if (const int64_t source = a.Source(target, choice); source >= 0) {
        ReadRow(a.dtype, a.x, source, a.width, row);
        for (int64_t i = 0; i < a.width; i += kLanes) sum += Load(row + i) * Load(other + i);
      }
      a.dots[target * a.choices + choice] = Sum(sum);
    }
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
