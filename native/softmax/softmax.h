// softmax(scale * x) over the visible columns. A row with none gives zeros.
#pragma once
#include "native/common/cpu_job.h"

namespace te_praxis {

struct SoftmaxArgs {
  DType dtype;
  int64_t examples, group_size, heads, rows, width;
  float scale;
  const void* x;
  Broadcast<const uint8_t> mask;  // non-zero is visible
  const int32_t* last_column;     // [groups, rows]: the last visible column of each row, or null
  void* y;                        // an input to backward
  const void* dy;
  void* dx;

  TE_PRAXIS_INLINE int64_t all_rows() const { return examples * heads * rows; }

  // How many leading columns of a row, counted through the whole array, may be visible.
  TE_PRAXIS_INLINE int64_t Visible(int64_t row) const {
    if (!last_column) return width;
    int64_t last = last_column[row / (group_size * heads * rows) * rows + row % rows];
    return Max<int64_t>(0, Min(width, last + 1));
  }

  TE_PRAXIS_INLINE const uint8_t* MaskRow(int64_t row) const {
    if (!mask.data) return nullptr;
    return mask.Matrix(row / (heads * rows), row / rows % heads) + row % rows * mask.row_stride();
  }
};

TE_PRAXIS_DECLARE_KERNEL(SoftmaxForward, SoftmaxArgs)
TE_PRAXIS_DECLARE_KERNEL(SoftmaxBackward, SoftmaxArgs)

}  // namespace te_praxis
