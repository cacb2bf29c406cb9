#include "native/common/cpu_job.h"

#include <atomic>

namespace te_praxis {

CpuJob::CpuJob(JobSize size) : size(size) {}
CpuJob::~CpuJob() = default;

InstructionSet BestInstructionSet() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return wide ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kPortable;
}

static std::atomic<InstructionSet> active{BestInstructionSet()};

InstructionSet ActiveInstructionSet() { return active; }
void SetInstructionSet(InstructionSet set) { active = set; }

}  // namespace te_praxis
