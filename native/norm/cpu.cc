#include "native/common/cpu_epilogue.h"
#include "native/norm/norm.h"
#include "native/rope/cpu_rotate.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

void AddRow(const NormArgs& a, const void* array, int64_t row, float* sum, float* spare) {
  ReadRow(a.dtype, array, row * a.width, a.width, spare);
  for (int64_t i = 0; i < a.width; i += kLanes) Store(sum + i, Load(sum + i) + Load(spare + i));
}

void RotateRow(const NormArgs& a, int64_t row, float direction, float* values) {
  const int64_t pairs = a.width / 2, angles = row / a.heads * pairs;
  Rotate<1>(values, a.cos + angles, a.sin + angles, direction, pairs);
}

// Reads a row into `x`, centred if the norm is, and returns 1 / sqrt(variance + epsilon).
float ReadCentred(const NormArgs& a, const void* array, int64_t row, float* x) {
  ReadRow(a.dtype, array, row * a.width, a.width, x);
  if (a.centre) {
    Floats sum{};
    for (int64_t i = 0; i < a.width; i += kLanes) sum += Load(x + i);
    float mean = Sum(sum) / a.width;
    for (int64_t i = 0; i < a.width; ++i) x[i] -= mean;
  }
  Floats squares{};
  for (int64_t i = 0; i < a.width; i += kLanes) squares += Load(x + i) * Load(x + i);
  return 1 / __builtin_sqrtf(Sum(squares) / a.width + a.epsilon);
}

}  // namespace

CpuJob* NormForward(const NormArgs& a, int64_t) {
  RowParts split(a.groups, a.rows, a.width);
  Epilogue::Start(a.cast, a.groups);
  return MakeJob({split.tasks, 4 * Padded(a.width)}, [=](int64_t task, JobMemory memory) {
    if (a.cast.idle(split.group(task))) return;
    Epilogue epilogue(a.cast, split.group(task));
    Carver carver(memory.worker);
    float *x = carver.Take(a.width), *gamma = carver.Take(a.width), *beta = carver.Take(a.width);
    float* spare = carver.Take(a.width);
    ReadWeights(a.gamma, split.group(task), a.width, 1, gamma);
    ReadWeights(a.beta, split.group(task), a.width, 0, beta);
    for (int64_t row = split.begin(task), end = split.end(task); row < end; ++row) {
      if (a.addend) {
        ReadRow(a.dtype, a.x, row * a.width, a.width, x);
        AddRow(a, a.addend, row, x, spare);
        WriteRow(a.dtype, a.total, row * a.width, a.width, x);
      }
      // The sum is read back as it was rounded, since that is what the backward pass gets.
      float rstd = ReadCentred(a, a.addend ? a.total : a.x, row, x);
      for (int64_t i = 0; i < a.width; i += kLanes) {
        Store(x + i, Load(x + i) * rstd * Load(gamma + i) + Load(beta + i));
      }
      if (a.cos) RotateRow(a, row, 1, x);
      epilogue.Write(a.y, row * a.width, a.width, x);
    }
  });
}

CpuJob* NormBackward(const NormArgs& a, int64_t) {
  RowParts split(a.groups, a.rows, a.width);
  ColumnSums sums(split, a.width);
  return MakeJob(sums.Size(3 * Padded(a.width)), [=](int64_t task, JobMemory memory) {
    Carver carver(memory.worker);
    float *x = carver.Take(a.width), *dy = carver.Take(a.width), *gamma = carver.Take(a.width);
    float *dgamma = sums.Start(task, memory), *dbeta = dgamma + Padded(a.width);
    ReadWeights(a.gamma, split.group(task), a.width, 1, gamma);
    for (int64_t row = split.begin(task), end = split.end(task); row < end; ++row) {
      float rstd = ReadCentred(a, a.x, row, x);
      ReadRow(a.dtype, a.dy, row * a.width, a.width, dy);
      if (a.cos) RotateRow(a, row, -1, dy);
      Floats total{}, along{};
      for (int64_t i = 0; i < a.width; i += kLanes) {
        Floats normed = Load(x + i) * rstd, upstream = Load(dy + i);
        Floats scaled = upstream * Load(gamma + i);
        Store(dgamma + i, Load(dgamma + i) + upstream * normed);
        Store(dbeta + i, Load(dbeta + i) + upstream);
        Store(dy + i, scaled);
        total += scaled;
        along += scaled * normed;
      }
      float shift = a.centre ? Sum(total) / a.width : 0, slope = Sum(along) / a.width * rstd;
      for (int64_t i = 0; i < a.width; i += kLanes) {
        Store(dy + i, (Load(dy + i) - shift - Load(x + i) * slope) * rstd);
      }
      if (a.dskip) AddRow(a, a.dskip, row, dy, x);
      WriteRow(a.dtype, a.dx, row * a.width, a.width, dy);
    }
    sums.Finish(task, memory, a.dgamma, a.dbeta);
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
