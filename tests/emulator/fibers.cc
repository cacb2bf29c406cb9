#include "tests/emulator/fibers.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

// Null unless a sanitizer's runtime is linked in.
extern "C" {
#define WEAK __attribute__((weak, visibility("default")))
WEAK void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
WEAK void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, size_t* size);
WEAK void* __tsan_get_current_fiber();
WEAK void* __tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void* fiber, unsigned flags);
WEAK void __tsan_acquire(void* address);
WEAK void __tsan_release(void* address);

// swapcontext makes a system call, which would cost more than everything else here.
void emulator_swap_stacks(void** save, void* resume);
}

asm(R"(
  .pushsection .text
emulator_swap_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kMaxCopies = 128, kSavedRegisters = 6;
constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned kSwitchIsNoFence = 1;

struct Context {
  void *stack_pointer, *tsan;
  const void* stack;
  size_t stack_bytes;
};

struct Barrier {
  int arrived, expected;
  unsigned round;
  char fence[2];  // addresses for TSan; a thread is at most one round ahead of another

  void OpenIfFull() {
    if (arrived > 0 && arrived == expected) arrived = 0, ++round;
  }
};

struct Thread {
  Context context;
  bool finished;
  const Barrier* waiting_at;
  unsigned round;
  int copy_count;
  Copy copies[kMaxCopies];

  bool ready() const { return !finished && (!waiting_at || waiting_at->round != round); }
};

struct Warp {
  Barrier barrier;
  LaneWords words[2][32];
};

struct {
  Thread threads[kMaxThreads];
  Warp warps[kMaxThreads / 32];
  Barrier barrier;
  Context scheduler;
  int current;
  unsigned index;
  unsigned char* shared;
  void (*body)(void*);
  void* closure;
  const char* error;
  char start_fence, end_fence;
} block;

void Release(void* fence) {
  if (__tsan_release) __tsan_release(fence);
}

void Acquire(void* fence) {
  if (__tsan_acquire) __tsan_acquire(fence);
}

void Switch(Context& from, Context& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kSwitchIsNoFence);
  emulator_swap_stacks(&from.stack_pointer, to.stack_pointer);
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

Thread& Self() { return block.threads[block.current]; }

// Goes straight to the warp's next lane if it can run, which halves the switches.
void Yield() {
  Thread& self = Self();
  const int next = block.current / 32 * 32 + (block.current + 1) % 32;
  const bool direct = !block.error && block.threads[next].ready();
  if (direct) block.current = next;
  Switch(self.context, direct ? Self().context : block.scheduler);
}

void Wait(Barrier& barrier, bool fences) {
  Thread& self = Self();
  self.waiting_at = &barrier;
  self.round = barrier.round;
  if (fences) Release(&barrier.fence[self.round % 2]);
  ++barrier.arrived;
  barrier.OpenIfFull();
  Yield();
  self.waiting_at = nullptr;
  if (fences) Acquire(&barrier.fence[self.round % 2]);
}

[[noreturn]] void ThreadMain() {
  if (__sanitizer_finish_switch_fiber) {
    Context previous;
    __sanitizer_finish_switch_fiber(nullptr, &previous.stack, &previous.stack_bytes);
    if (!block.scheduler.stack) {
      block.scheduler.stack = previous.stack;
      block.scheduler.stack_bytes = previous.stack_bytes;
    }
  }
  for (;;) {
    Acquire(&block.start_fence);
    block.body(block.closure);
    if (Self().copy_count) Fail("a thread ended with a copy in flight");
    Release(&block.end_fence);
    Self().finished = true;
    --block.barrier.expected;  // as on a GPU, threads that have left do not hold up the block
    block.barrier.OpenIfFull();
    Yield();
  }
}

void Rewind(int index) {
  Context& context = block.threads[index].context;
  if (!context.stack) {
    void* stack =
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack, 4096, PROT_NONE);
    context = {nullptr, __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr, stack, kStackBytes};
  }
  // Staggered, so that the stacks' tops do not share cache sets.
  auto top = reinterpret_cast<uintptr_t>(context.stack) + kStackBytes - index % 64 * 64;
  void** return_address = reinterpret_cast<void**>(top) - 2;
  *return_address = reinterpret_cast<void*>(ThreadMain);
  context.stack_pointer = return_address - kSavedRegisters;
}

// Runs each warp as far as it can go, in an order that alternates between blocks. That is the
// schedule under which a missing barrier does the most harm.
void RunBlock(int threads) {
  const int warps = threads / 32;
  block.barrier = {0, threads};
  for (int i = 0; i < warps; ++i) block.warps[i].barrier = {0, 32};
  for (Thread* thread = block.threads; thread < block.threads + threads; ++thread) {
    thread->finished = false;
    thread->waiting_at = nullptr;
    thread->copy_count = 0;
  }
  Release(&block.start_fence);
  while (block.barrier.expected > 0 && !block.error) {
    bool moved = false;
    for (int i = 0; i < warps; ++i) {
      const int first = 32 * (block.index % 2 ? warps - 1 - i : i);
      for (int lane = 0; lane < 32 && !block.error; ++lane) {
        if (!block.threads[first + lane].ready()) continue;
        block.current = first + lane;
        Switch(block.scheduler, Self().context);
        moved = true;
        lane = -1;
      }
    }
    if (!moved) block.error = "deadlock: threads wait at different barriers";
  }
  Acquire(&block.end_fence);
}

}  // namespace

Dim blockDim;

const char* RunGrid(unsigned blocks, Dim size, size_t shared_bytes, void (*body)(void*),
                    void* closure) {
  const int threads = size.x * size.y;
  if (blocks == 0 || threads == 0 || threads > kMaxThreads || threads % 32) {
    return "invalid configuration argument";
  }
  blockDim = size;
  block.body = body;
  block.closure = closure;
  block.error = nullptr;
  if (__tsan_get_current_fiber) block.scheduler.tsan = __tsan_get_current_fiber();
  for (int i = 0; i < threads; ++i) Rewind(i);
  if (posix_memalign(reinterpret_cast<void**>(&block.shared), 128, shared_bytes)) {
    return "out of memory";
  }
  for (block.index = 0; block.index < blocks && !block.error; ++block.index) {
    std::memset(block.shared, 0xff, shared_bytes);
    RunBlock(threads);
  }
  std::free(block.shared);
  return block.error;
}

void Fail(const char* error) {
  block.error = error;
  for (;;) Yield();
}

Dim ThreadIndex() { return {block.current % blockDim.x, block.current / blockDim.x}; }
Dim BlockIndex() { return {block.index, 0}; }
unsigned char* SharedMemory() { return block.shared; }
int Lane() { return block.current % 32; }

void SyncBlock() { Wait(block.barrier, true); }
void SyncWarp() { Wait(block.warps[block.current / 32].barrier, true); }

const LaneWords* Exchange(const LaneWords own, void (*combine)(LaneWords*)) {
  Warp& warp = block.warps[block.current / 32];
  LaneWords* words = warp.words[warp.barrier.round % 2];
  for (int i = 0; i < 6; ++i) words[Lane()][i] = own[i];
  if (combine && warp.barrier.arrived == 31) combine(words);
  Wait(warp.barrier, false);
  return words;
}

void PushCopy(Copy copy) {
  if (Self().copy_count == kMaxCopies) Fail("too many copies in flight");
  Self().copies[Self().copy_count++] = copy;
}

bool PopCopy(Copy* copy) {
  if (Self().copy_count == 0) return false;
  *copy = Self().copies[--Self().copy_count];
  return true;
}

}  // namespace emulator
