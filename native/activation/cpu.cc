#include "native/common/cpu_epilogue.h"
// functions.h builds on the vector arithmetic above.
#include "native/activation/functions.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

// Rows pass through in pieces that fit the first-level cache together.
constexpr int64_t kPiece = 512;

struct Pieces {
  static int64_t Floats(int64_t width) { return 3 * kPiece + 2 * Padded(width); }

  Pieces(const ActivationArgs& a, int64_t group, float* memory)
      : x(memory), up(x + kPiece), dy(up + kPiece), bias(dy + kPiece),
        up_bias(bias + Padded(a.width)) {
    ReadWeights(a.bias, group, a.width, 0, bias);
    ReadWeights(a.up_bias, group, a.width, 0, up_bias);
    Fill(up, kPiece, 1);
  }

  // Calls visit(offset, column, count, row_scale) with x and up read.
  template <class Visit>
  void Each(const ActivationArgs& a, int64_t begin, int64_t end, Visit visit) const {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < a.width; column += kPiece) {
        int64_t count = Min(kPiece, a.width - column), offset = row * a.width + column;
        ReadRow(a.dtype, a.x, offset, count, x);
        if (a.up) ReadRow(a.dtype, a.up, offset, count, up);
        visit(offset, column, count, a.row_scale ? a.row_scale[row] : 1.f);
      }
    }
  }

  float *x, *up, *dy, *bias, *up_bias;
};

}  // namespace

CpuJob* ActivationForward(const ActivationArgs& a, int64_t) {
  RowParts split(a.groups, a.rows, a.width);
  Epilogue::Start(a.cast, a.groups);
  return MakeJob({split.tasks, Pieces::Floats(a.width)}, [=](int64_t task, JobMemory memory) {
    const Pieces p(a, split.group(task), memory.worker);
    if (a.cast.idle(split.group(task))) return;
    Epilogue epilogue(a.cast, split.group(task));
    auto visit = [&a, &epilogue, p](int64_t offset, int64_t column, int64_t count, float scale) {
      WithActivation(a.activation, [=](auto activate) {
        for (int64_t i = 0; i < count; i += kLanes) {
          Floats value = activate(Load(p.x + i) + Load(p.bias + column + i)).value;
          Store(p.x + i, value * (Load(p.up + i) + Load(p.up_bias + column + i)) * scale);
        }
      });
      epilogue.Write(a.y, offset, count, p.x);
    };
    p.Each(a, split.begin(task), split.end(task), visit);
  });
}

CpuJob* ActivationBackward(const ActivationArgs& a, int64_t) {
  RowParts split(a.groups, a.rows, a.width);
  ColumnSums sums(split, a.width);
  Epilogue::Start(a.cast, a.groups);
  return MakeJob(sums.Size(Pieces::Floats(a.width)), [=](int64_t task, JobMemory memory) {
    const Pieces p(a, split.group(task), memory.worker);
    if (a.cast.idle(split.group(task))) return;
    Epilogue epilogue(a.cast, split.group(task));
    float *dbias = sums.Start(task, memory), *dup_bias = dbias + Padded(a.width);
    auto visit = [=, &a, &epilogue](int64_t offset, int64_t column, int64_t count, float scale) {
      ReadRow(a.dtype, a.dy, offset, count, p.dy);
      WithActivation(a.activation, [=](auto activate) {
        for (int64_t i = 0, j = column; i < count; i += kLanes, j += kLanes) {
          auto [value, slope] = activate(Load(p.x + i) + Load(p.bias + j));
          Floats dy = Load(p.dy + i) * scale;
          Floats dx = dy * slope * (Load(p.up + i) + Load(p.up_bias + j)), dup = dy * value;
          Store(p.x + i, dx);
          Store(p.dy + i, dup);
          Store(dbias + j, Load(dbias + j) + dx);
          Store(dup_bias + j, Load(dup_bias + j) + dup);
        }
      });
      epilogue.Write(a.dx, offset, count, p.x);
      if (a.up) epilogue.Write(a.dup, offset, count, p.dy);
    };
    p.Each(a, split.begin(task), split.end(task), visit);
    sums.Finish(task, memory, a.dbias, a.dup_bias);
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
