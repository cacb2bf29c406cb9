// What a CPU kernel hands to the thread pool, and the instruction sets that kernels are built for.
#pragma once
#include "native/common/types.h"

namespace te_praxis {

struct JobSize {
  int64_t tasks = 0;
  int64_t worker_floats = 0;
  int64_t shared_floats = 0;
  int64_t counters = 0;
};

// Floats are aligned to 64 bytes and not initialised; counters start at zero.
struct JobMemory {
  float* worker;
  float* shared;
  int32_t* counters;
};

// Threads take tasks in the order of their indices. Tasks end in any order, and never wait for each
// other.
class CpuJob {
 public:
  explicit CpuJob(JobSize size);
  virtual ~CpuJob();
  virtual void Run(int64_t task, JobMemory memory) const = 0;
  const JobSize size;
};

// The last two run the AVX-512 build, which then multiplies bfloat16 with their instructions.
enum class InstructionSet { kPortable, kAvx2, kAvx512, kAvx512Bf16, kAmx };

InstructionSet BestInstructionSet();
InstructionSet ActiveInstructionSet();
void SetInstructionSet(InstructionSet);

// Each cpu.cc is compiled once for each set, into the namespace that TE_PRAXIS_ISA names.
#define TE_PRAXIS_DECLARE_KERNEL(name, Args)   \
  namespace portable {                         \
  CpuJob* name(const Args&, int64_t threads);  \
  }                                            \
  namespace avx2 {                             \
  CpuJob* name(const Args&, int64_t threads);  \
  }                                            \
  namespace avx512 {                           \
  CpuJob* name(const Args&, int64_t threads);  \
  }                                            \
  namespace cuda {                             \
  LaunchError name(const Args&, void* stream); \
  }

}  // namespace te_praxis
