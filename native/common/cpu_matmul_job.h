// Shares the blocks of dense and grouped matmuls among threads.
#pragma once
#include "native/common/cpu_matmul.h"

namespace te_praxis::TE_PRAXIS_ISA {

// Cuts a product into blocks: as few as give each thread one, since each packs its operands.
// The cut does not change the order of any sum.
struct MatmulBlocks {
  MatmulBlocks(int64_t matrices, int64_t rows, int64_t columns, int64_t threads)
      : width(RoundUp(CeilDiv(columns, CeilDiv(columns, MatmulWorker::kMaxColumns)), 48)),
        across(CeilDiv(columns, width)) {
    const int64_t parts =
        Max(CeilDiv(rows, MatmulWorker::kMaxRows), CeilDiv(threads, matrices * across));
    height = RoundUp(CeilDiv(rows, parts), 16);
    count = across * CeilDiv(rows, height);
  }

  int64_t row(int64_t task) const { return task % count / across * height; }
  int64_t column(int64_t task) const { return task % across * width; }

  int64_t width, across, height, count;
};

// What one task works on. The other fields are fixed before its queue opens.
struct MatmulShare {
  StripQueue queue;
  int64_t block;
  float* sums;
};

// Takes part of the largest share. False if that has nothing to give.
inline bool TakeOver(MatmulShare* shares, int64_t count, MatmulShare& own) {
  MatmulShare* busiest = shares;
  for (MatmulShare* share = shares; share < shares + count; ++share) {
    if (share->queue.Peek().left() > busiest->queue.Peek().left()) busiest = share;
  }
  const Strips work = busiest->queue.Split();
  if (work.left() == 0) return false;
  own.block = busiest->block;
  own.sums = busiest->sums;
  own.queue.Open(work);
  return true;
}

// A task for each block, which `block_at(index)` describes, and then some that help the slowest.
// By then no block is left to start, so the sums in each worker's memory stay where they are.
template <class BlockAt>
CpuJob* MultiplyBlocks(int64_t blocks, int64_t most_rows, int64_t threads, BlockAt block_at) {
  const int64_t tasks = blocks + 4 * (threads - 1);
  const JobSize size{tasks, MatmulWorker::WorkerFloats(most_rows), 0,
                     tasks * int64_t{sizeof(MatmulShare) / sizeof(int32_t)}};
  return MakeJob(size, [=](int64_t task, JobMemory memory) {
    MatmulShare* shares = reinterpret_cast<MatmulShare*>(memory.counters);
    MatmulShare& own = shares[task];
    if (task < blocks) {
      own.block = task;
      own.sums = MatmulWorker::Sums(memory.worker);
      own.queue.Open(MatmulWorker(block_at(task), memory.worker).AllStrips());
    } else if (!TakeOver(shares, tasks, own)) {
      return;
    }
    MatmulWorker(block_at(own.block), memory.worker).Run(own.queue, own.sums);
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
