#include "native/cast/cast.h"
#include "native/common/cpu_epilogue.h"

namespace te_praxis::TE_PRAXIS_ISA {

CpuJob* CastToFloat8(const CastArgs& a, int64_t) {
  constexpr int64_t kPiece = 2048;
  const int64_t pieces = CeilDiv(a.size, kPiece);
  RowParts split(a.groups, pieces, kPiece);
  Epilogue::Start(a.cast, a.groups);
  return MakeJob({split.tasks, kPiece}, [=](int64_t task, JobMemory memory) {
    if (a.cast.idle(split.group(task))) return;
    Epilogue epilogue(a.cast, split.group(task));
    for (int64_t piece = split.begin(task), end = split.end(task); piece < end; ++piece) {
      const int64_t first = piece % pieces * kPiece, count = Min(kPiece, a.size - first);
      const int64_t offset = split.group(task) * a.size + first;
      ReadRow(a.dtype, a.x, offset, count, memory.worker);
      epilogue.Write(a.y, offset, count, memory.worker);
    }
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
