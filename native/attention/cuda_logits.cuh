// Which tiles a block visits, and what happens to their logits. Forward and backward share it.
#pragma once
#include "native/attention/attention.h"
#include "native/common/cuda_tiles.cuh"

namespace te_praxis::cuda {

constexpr int kSpanTokens = 32;

// The scratch buffer, which SummariseTags and the backward pass's first kernel fill.
// te_praxis/ops/attention_kernels.py asks XLA for this many bytes.
struct Workspace {
  // Statistics are padded, so that every tile of queries has all of its own.
  static constexpr int kStatisticsPadding = 64;

  explicit Workspace(const AttentionArgs& a, bool backward)
      : query_runs(CeilDiv(a.queries, kSpanTokens)),
        key_runs(CeilDiv(a.keys, kSpanTokens)),
        padded_queries(RoundUp(a.queries, kStatisticsPadding)) {
    const int64_t rows = backward ? a.examples * a.heads * padded_queries : 0;
    statistics = static_cast<float2*>(a.scratch.data);
    query_spans = reinterpret_cast<Span*>(statistics + rows);
    key_spans = query_spans + a.examples * query_runs;
    fits = reinterpret_cast<uintptr_t>(statistics) % 16 == 0 &&
           rows * sizeof(float2) + a.examples * (query_runs + key_runs) * sizeof(Span) <=
               size_t(a.scratch.bytes);
  }

  float2* statistics;  // [examples, heads, padded_queries]: lse in base 2, and dout . out
  Span *query_spans, *key_spans;  // [examples, runs]: one for each run of kSpanTokens tokens
  int query_runs, key_runs, padded_queries;
  bool fits;
};

LaunchError SummariseTags(const AttentionArgs& a, const Workspace& workspace, void* stream);

struct Head {
  TE_PRAXIS_DEVICE int64_t flat(const AttentionArgs& a) const {
    return int64_t{example} * a.heads + index;
  }

  // This head's rows of an array that is laid out as q is, and of one laid out as k is.
  TE_PRAXIS_DEVICE HeadRows Queries(const AttentionArgs& a, const void* array, int dim) const {
    return {array, a.QueryRow(example, 0, index), a.queries, a.heads, dim};
  }
  TE_PRAXIS_DEVICE HeadRows Keys(const AttentionArgs& a, const void* array, int dim) const {
    return {array, a.KeyRow(example, 0, kv_index), a.keys, a.kv_heads, dim};
  }

  int example, index, kv_index;
};

template <int kTokens>
TE_PRAXIS_DEVICE Span SpanOfTile(const Span* spans, int runs, int tile) {
  Span span = spans[tile * (kTokens / kSpanTokens)];
#pragma unroll
  for (int i = 1; i < kTokens / kSpanTokens; ++i) {
    span = span.With(spans[Min(tile * (kTokens / kSpanTokens) + i, runs - 1)]);
  }
  return span;
}

// The logits between a block's own kRows tokens, which are keys if kKeyRows and otherwise
// queries, and tiles of kColumns tokens of the other kind.
template <bool kKeyRows, int kRows, int kColumns>
class Logits {
 public:
  using Values = Fragment<kRows / kWarps / 16, kColumns>;

  TE_PRAXIS_DEVICE Logits(const AttentionArgs& a, const Workspace& workspace, Head head,
                          int row_tile)
      : a_(a), workspace_(workspace), head_(head), row_tile_(row_tile) {}

  // Moves to the next tile that is not wholly masked, and returns whether there is one.
  // Each lane judges one tile, so a warp passes over 32 masked tiles at a time.
  TE_PRAXIS_DEVICE bool Next() {
    const int columns = kKeyRows ? a_.queries : a_.keys;
    int next = tile_ + 1;
    for (;; next = next / 32 * 32 + 32) {
      if (next * kColumns >= columns) return false;
      if (next % 32 == 0) Judge(next + Lane(), columns);
      if (live_ >> next % 32) break;
    }
    tile_ = next + __ffs(live_ >> next % 32) - 1;
    return true;
  }

  // Where the current tile starts, and whether tags hide any of it.
  struct Place {
    int first;
    bool partial;
  };
  TE_PRAXIS_DEVICE Place place() const {
    return {tile_ * kColumns, (whole_ >> tile_ % 32 & 1) == 0};
  }

  // Finish() leaves logits that are to be multiplied by this. Without a bias or a cap the scale
  // rides on the exponent's multiplication, and costs nothing.
  TE_PRAXIS_DEVICE float unit() const { return plain() ? a_.scale : 1; }

  // Scales, biases, caps and masks raw products.
  TE_PRAXIS_DEVICE void Finish(Values& values, Place place) const {
    if (!plain()) values.Each([&](float& x, int, int) { x *= a_.scale; });
    if (a_.bias.data) {
      EachStored(values, place, a_.bias, [](float& x, float bias) { x += bias; });
    }
    if (a_.cap > 0) {
      const float to_exponent = 2 * kLog2E * Reciprocal(a_.cap);
      values.Each([&](float& x, int, int) { x = Capped(x, a_.cap, to_exponent); });
    }
    if (!place.partial && !a_.mask.data) return;
    const Origin origin = OriginOf(place);
    uint64_t shown = Where(origin, [](Tag query, Tag key, int, int) { return Sees(query, key); });
    if (a_.mask.data) {
      const uint8_t* mask = a_.mask.Matrix(origin.head.example, origin.head.index);
      shown &= Where(origin, [&](Tag, Tag, int query, int key) {
        return query < a_.queries && key < a_.keys && mask[query * a_.mask.row_stride() + key];
      });
    }
    values.Each([&](float& x, int r, int c) { x = Bit(shown, r, c) ? x : -kInfinity; });
  }

  // Calls visit(value, row, column, factor) with what dropout multiplies each probability by.
  template <class Visit>
  TE_PRAXIS_DEVICE void EachKept(Values& values, Place place, Visit visit) const {
    const Origin origin = OriginOf(place);
    const uint32_t* seeds = a_.seeds + 2 * origin.head.flat(a_);
    const uint64_t kept = Where(origin, [&](Tag query, Tag key, int, int) {
      return Scramble(Noise(seeds[0], query.index) + Noise(seeds[1], key.index)) >= a_.drop_below;
    });
    values.Each(
        [&](float& x, int r, int c) { visit(x, r, c, Bit(kept, r, c) ? a_.kept_scale : 0.f); });
  }

  // Calls visit(value, element) for the pairs that a [queries, keys] array holds.
  template <class T, class Visit>
  TE_PRAXIS_DEVICE void EachStored(Values& values, Place place, const Broadcast<T>& array,
                                   Visit visit) const {
    const Origin origin = OriginOf(place);
    T* matrix = array.Matrix(origin.head.example, origin.head.index);
    values.Each([&](float& x, int r, int c) {
      const int row = origin.Row(r), column = origin.Column(c);
      const int query = kKeyRows ? column : row, key = kKeyRows ? row : column;
      if (query < a_.queries && key < a_.keys) visit(x, matrix[query * array.row_stride() + key]);
    });
  }

  // The token of this lane's row r.
  TE_PRAXIS_DEVICE int Row(int r) const {
    return row_tile_ * kRows + Warp() * (kRows / kWarps) + Values::RowOf(r);
  }

 private:
  TE_PRAXIS_DEVICE bool plain() const { return !a_.bias.data && a_.cap == 0 && a_.scale > 0; }

  // Where this lane's first logit lies.
  struct Origin {
    Head head;
    int row, column;
    TE_PRAXIS_DEVICE int Row(int r) const { return row + r * 8; }
    TE_PRAXIS_DEVICE int Column(int c) const { return column + c / 2 * 8 + c % 2; }
  };
  TE_PRAXIS_DEVICE Origin OriginOf(Place place) const {
    return {{Unhoisted(head_.example), Unhoisted(head_.index), 0},
            Unhoisted(Row(0)),
            Unhoisted(place.first) + Values::ColumnOf(0)};
  }

  template <bool kKey>
  TE_PRAXIS_DEVICE Tag TagOf(int example, int token) const {
    return kKey ? a_.KeyTag(example, token) : a_.QueryTag(example, token);
  }

  // A bit for each of this lane's logits: test(query's tag, key's tag, query, key). Unrolled, the
  // loop would hold all its tags in registers at once.
  template <class Test>
  TE_PRAXIS_DEVICE uint64_t Where(Origin o, Test test) const {
    Tag rows[Values::kOwnRows];
#pragma unroll
    for (int r = 0; r < Values::kOwnRows; ++r) rows[r] = TagOf<kKeyRows>(o.head.example, o.Row(r));
    uint64_t bits = 0;
#pragma unroll 1
    for (int c = 0; c < Values::kOwnColumns; ++c) {
      const Tag column = TagOf<!kKeyRows>(o.head.example, o.Column(c));
      uint32_t own = 0;
#pragma unroll
      for (int r = 0; r < Values::kOwnRows; ++r) {
        own |= (kKeyRows ? test(column, rows[r], o.Column(c), o.Row(r))
                         : test(rows[r], column, o.Row(r), o.Column(c)))
               << r;
      }
      bits |= uint64_t{own} << c * Values::kOwnRows;
    }
    return bits;
  }
  TE_PRAXIS_DEVICE static bool Bit(uint64_t bits, int r, int c) {
    return bits >> (c * Values::kOwnRows + r) & 1;
  }

  TE_PRAXIS_DEVICE void Judge(int tile, int columns) {
    const Workspace& w = workspace_;
    bool live = false, whole = false;
    if (tile * kColumns < columns) {
      const int64_t example = Unhoisted(head_.example);
      const int own = Unhoisted(row_tile_);
      Span queries = SpanOfTile<kKeyRows ? kColumns : kRows>(w.query_spans + example * w.query_runs,
                                                             w.query_runs, kKeyRows ? tile : own);
      Span keys = SpanOfTile<kKeyRows ? kRows : kColumns>(w.key_spans + example * w.key_runs,
                                                          w.key_runs, kKeyRows ? own : tile);
      live = !SeesNone(queries, keys);
      whole = SeesAll(queries, keys) && (tile + 1) * kColumns <= columns;
    }
    live_ = __ballot_sync(kWholeWarp, live);
    whole_ = __ballot_sync(kWholeWarp, whole);
  }

  const AttentionArgs& a_;
  const Workspace& workspace_;
  const Head head_;
  const int row_tile_;
  int tile_ = -1;
  uint32_t live_ = 0, whole_ = 0;  // a bit for each of the current 32 tiles
};

// Calls body(type, dim) with the kernels' head dimension that holds both of the call's.
template <class Body>
LaunchError WithTypeAndDim(const AttentionArgs& a, const Workspace& workspace, Body body) {
  const int dim = Max(a.key_dim, a.value_dim);
  if (!workspace.fits) return "the scratch buffer is too small or misaligned";
  if (a.examples > INT32_MAX || int64_t{a.heads} * dim > INT32_MAX)
    return "too many examples or heads";
  return WithHalfType(a.dtype, [&](auto type) -> LaunchError {
    if (dim <= 64) return body(type, std::integral_constant<int, 64>());
    if (dim <= 128) return body(type, std::integral_constant<int, 128>());
    if (dim <= 256) return body(type, std::integral_constant<int, 256>());
    return "head dimensions must be at most 256";
  });
}

inline bool AllAligned(const AttentionArgs& a) {
  return Aligned<DType::kBFloat16>(a.key_dim, a.q, a.k, a.dq, a.dk) &&
         Aligned<DType::kBFloat16>(a.value_dim, a.v, a.out, a.dout, a.dv);
}

}  // namespace te_praxis::cuda
