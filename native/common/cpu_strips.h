// Lets an idle thread take over some of a busy one's rows in a matmul. Neither waits for the other.
#pragma once
#include "native/common/types.h"

namespace te_praxis::TE_PRAXIS_ISA {

// The work that a task has left: the strips of rows from `next` to `end` in this part of the sum,
// and those from `begin` to `end` in each later part. It is aligned to be swapped atomically.
struct alignas(8) Strips {
  int32_t later_parts;
  uint8_t begin, next, end;
  uint8_t unused = 0;  // a swap would compare padding too

  int64_t left() const { return int64_t{later_parts} * (end - begin) + (end - next); }
  int64_t left_to_share() const { return end - begin > 1 ? left() : 0; }
};

// All zeros is a queue with no work.
class StripQueue {
 public:
  // A thread that sees this work also sees what the owner wrote before.
  void Open(Strips work) { __atomic_store(&work_, &work, __ATOMIC_RELEASE); }

  Strips Peek() const {
    Strips work;
    __atomic_load(&work_, &work, __ATOMIC_ACQUIRE);
    return work;
  }

  // For the owner, whose last strip must be finished. It is to do strip `taken.next`.
  bool Take(Strips& taken) {
    for (Strips seen = Peek(); seen.left() > 0;) {
      taken = seen;
      if (taken.next == taken.end) --taken.later_parts, taken.next = taken.begin;
      Strips rest = taken;
      ++rest.next;
      if (Swap(seen, rest)) return true;
    }
    return false;
  }

  // For another thread. It gets up to half of the work, or none. Each strip's parts are added in
  // order, so it gets either the last strips, which the owner has not reached, from this part on;
  // or the first strips, which the owner has finished, from the next part on.
  Strips Split() {
    for (Strips seen = Peek();;) {
      const int64_t half = (seen.left() + 1) / 2, later = seen.later_parts;
      const int64_t before_owners = Max(0, seen.next - 1 - seen.begin);
      const int64_t unreached = Min<int64_t>(seen.end - seen.next, half / (later + 1));
      const int64_t finished = later ? Min(before_owners, half / later) : 0;
      Strips kept = seen, given = seen;
      if (finished * later > unreached * (later + 1)) {
        kept.begin = given.end = seen.begin + finished;
        given.next = given.end;
      } else {
        kept.end = given.begin = given.next = seen.end - unreached;
      }
      if (given.left() == 0 || Swap(seen, kept)) return given;
    }
  }

 private:
  // If it fails, `seen` becomes the present value.
  bool Swap(Strips& seen, Strips work) {
    return __atomic_compare_exchange(&work_, &seen, &work, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE);
  }

  Strips work_;
};

}  // namespace te_praxis::TE_PRAXIS_ISA
