// Runs a CUDA grid on the host: one block at a time, with a fiber for each thread.
//
// This part is never built with a sanitizer, so that they see the kernel's accesses alone.
#pragma once
#include <cstddef>
#include <cstdint>

namespace emulator {

struct Dim {
  constexpr Dim(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

// Returns null, or what went wrong. Shared memory starts as NaNs in each block.
const char* RunGrid(unsigned blocks, Dim threads, size_t shared_bytes, void (*body)(void*),
                    void* closure);

// Ends the grid with this error.
[[noreturn]] void Fail(const char* error);

Dim ThreadIndex();
Dim BlockIndex();
extern Dim blockDim;
unsigned char* SharedMemory();
int Lane();

void SyncBlock();
void SyncWarp();

// Each lane offers six words, and gets those of all 32. It is no fence for memory.
// The lane that arrives last first calls `combine`, if there is one, which may rewrite them.
using LaneWords = uint32_t[6];
const LaneWords* Exchange(const LaneWords own, void (*combine)(LaneWords*) = nullptr);

// Copies that this thread has started and not yet waited for.
struct Copy {
  void* to;
  const void* from;
};
void PushCopy(Copy copy);
bool PopCopy(Copy* copy);

}  // namespace emulator
