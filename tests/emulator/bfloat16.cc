// The CPU handler of a build whose AVX-512 vectors and bfloat16 instructions are emulated.
#include "native/common/ffi.h"

#pragma GCC visibility push(default)

extern "C" XLA_FFI_Error* EmulatedBFloat16(XLA_FFI_CallFrame* frame) {
  return te_praxis::TePraxisCpu(frame);
}

extern "C" void Emulate(te_praxis::InstructionSet set) { SetInstructionSet(set); }

#pragma GCC visibility pop
