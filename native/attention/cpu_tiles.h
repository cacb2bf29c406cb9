// The tiles of CPU attention, and the logits between them.
//
// Logits are held as [keys, queries], a query to a lane, so the softmax needs no reduction across
// lanes. A task packs a block of query strips once; each key tile is then read once for them all.
#pragma once
#include "native/attention/attention.h"
#include "native/attention/cpu_products.h"
#include "native/common/cpu_kernel.h"

namespace te_praxis::TE_PRAXIS_ISA {

// A strip is a whole number of three-vector panels. With AVX-512 it is whole AMX squares instead,
// whatever the dtype.
constexpr int kStripQueries = kHasPairs ? 64 : 48;
constexpr int kTileKeys = kHasPairs ? 64 : 96;
// A strip leaves out the groups at a tile's ends that it cannot see.
constexpr int kGroupKeys = kSideMultiple;
constexpr int kMaxStrips = 16;  // in a block
constexpr int kLogits = kTileKeys * kStripQueries;

// Queries take the scale as they are packed, unless rounding to pairs would then change them.
TE_PRAXIS_INLINE bool ScalesQueries(const AttentionArgs& a) {
  const bool is_power_of_two = (BitCast<uint32_t>(a.scale) & 0x7fffff) == 0;
  return is_power_of_two || UnitFor(a.dtype) == Unit::kFloats;
}

TE_PRAXIS_INLINE void Scale(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) Store(values + i, Load(values + i) * factor);
}

TE_PRAXIS_INLINE int64_t Side(int64_t count) { return RoundUp(count, kSideMultiple); }

// The extra cache line keeps a tile's rows from sharing a few cache sets.
TE_PRAXIS_INLINE int64_t RowStride(int64_t dim) { return Side(dim) + 16; }

// Floats in one strip, held as [dim, queries] and as [queries, dim].
TE_PRAXIS_INLINE int64_t ColumnFloats(int64_t dim) { return Side(dim) * kStripQueries; }
TE_PRAXIS_INLINE int64_t RowFloats(int64_t dim) { return RowStride(dim) * kStripQueries; }

// A tile or a strip as [count, dim], and a strip as [count, queries].
TE_PRAXIS_INLINE Matrix AsRows(float* data, int64_t count, int64_t dim) {
  return {data, Side(count), Side(dim), RowStride(dim)};
}
TE_PRAXIS_INLINE Matrix AsColumns(float* data, int64_t count) {
  return {data, Side(count), kStripQueries, kStripQueries};
}

// Reads `count` of a tile's `rows` rows, `gap` rows apart in the array; the rest are zeros.
inline void ReadTile(DType dtype, const void* array, int64_t first_row, int64_t gap, int64_t dim,
                     int count, int rows, float* tile) {
  for (int i = 0; i < count; ++i) {
    float* row = tile + i * RowStride(dim);
    ReadRow(dtype, array, (first_row + i * gap) * dim, dim, row);
    Fill(row + Padded(dim), Side(dim) - Padded(dim), 0);
  }
  Fill(tile + count * RowStride(dim), (rows - count) * RowStride(dim), 0);
}

// [queries, dim] to [dim, queries]. Both have room for whole vectors.
inline void TransposeStrip(const float* __restrict rows, int64_t dim, float* __restrict columns) {
  for (int64_t d = 0; d < Side(dim); d += kLanes) {
    for (int i = 0; i < kStripQueries; i += kLanes) {
      Transpose(rows + i * RowStride(dim) + d, RowStride(dim), columns + d * kStripQueries + i,
                kStripQueries);
    }
  }
}

struct Head {
  int64_t example;
  int32_t index;
};

// The queries of one head that share each reading of its keys.
struct Block {
  Head head;
  int32_t first, count;
};

// Cuts each head's queries into blocks: as few as keep the threads busy.
struct Blocks {
  Blocks(const AttentionArgs& a, int64_t heads, int64_t threads) : queries(a.queries) {
    const int64_t strips = Max<int64_t>(1, CeilDiv(queries, kStripQueries));
    constexpr int64_t kFewestStrips = 4, kBlocksPerThread = 8;
    const int64_t share = heads * strips / (kBlocksPerThread * threads);
    const int64_t most = Min<int64_t>(kMaxStrips, Max(kFewestStrips, share));
    height = CeilDiv(strips, CeilDiv(strips, most)) * kStripQueries;
    count = CeilDiv(queries, height);
  }

  Block Of(Head head, int64_t index) const {
    const int32_t first = index * height;
    return {head, first, Min(height, queries - first)};
  }

  int32_t queries, height;
  int64_t count;
};

struct Strip {
  void Describe(const AttentionArgs& a, Head head, int32_t first_query) {
    first = first_query;
    count = Min(kStripQueries, a.queries - first);
    span = Span::Of(a.QueryTag(head.example, first));
    for (int i = 0; i < kStripQueries; ++i) {
      Tag tag = a.QueryTag(head.example, first + i);
      span = span.With(Span::Of(tag));
      segment[i] = tag.segment;
      position[i] = tag.first;
      if (a.seeds) noise[i] = Noise(a.seeds[(head.example * a.heads + head.index) * 2], tag.index);
    }
  }

  // Reads this strip of an array that is laid out as q is.
  void Read(const AttentionArgs& a, Head head, const void* array, int64_t dim, float* rows) const {
    ReadTile(a.dtype, array, a.QueryRow(head.example, first, head.index), a.heads, dim, count,
             kStripQueries, rows);
  }

  // Writes [dim, queries], times each query's factor, to such an array, by way of `rows`.
  void Write(const AttentionArgs& a, Head head, const float* columns, const float* factors,
             int64_t dim, float* rows, void* array) const {
    for (int64_t d = 0; d < dim; d += kLanes) {
      for (int i = 0; i < count; i += kLanes) {
        Transpose(columns + d * kStripQueries + i, kStripQueries, rows + i * RowStride(dim) + d,
                  RowStride(dim));
      }
    }
    for (int i = 0; i < count; ++i) {
      float* row = rows + i * RowStride(dim);
      Scale(row, dim, factors[i]);
      WriteRow(a.dtype, array, a.QueryRow(head.example, first + i, head.index) * dim, dim, row);
    }
  }

  int32_t first, count;
  Span span;
  int32_t segment[kStripQueries], position[kStripQueries];
  uint32_t noise[kStripQueries];
};

// The keys of a tile that one strip works on. Rows from `count` to `rows` are masked.
struct KeyRun {
  int32_t first, count, rows;
  Operand keys, values;  // as [keys, dim]; values only in the backward pass
  Operand transposed;    // as [dim, keys]: the values going forward, and the keys going backward
  const uint32_t* noise;
};

enum class Pass { kForward, kBackward };

// Walks the key tiles of one head, for a block of strips.
class KeyWalk {
 public:
  KeyWalk(const AttentionArgs& a, Pass pass, Carver& carver)
      : products(a.dtype),
        logits(carver.Take(kLogits)),
        a_(a),
        pass_(pass),
        keys_(carver.Take(kTileKeys * RowStride(a.key_dim))),
        values_(carver.Take(kTileKeys * RowStride(a.value_dim))),
        transposed_(carver.Take(kTileKeys / 2 * Side(Max(a.key_dim, a.value_dim)))) {}

  void Start(Block block) {
    head_ = block.head;
    strip_count = CeilDiv(block.count, kStripQueries);
    for (int s = 0; s < strip_count; ++s) {
      strips[s].Describe(a_, head_, block.first + s * kStripQueries);
    }
  }

  // Calls visit(strip index) with `run` and `logits` ready, for each pair that is not wholly
  // masked. `queries` holds each strip as [key_dim, queries], from `PackQueries` and then
  // `Products::Right`.
  template <class Visit>
  void Each(const Operand* queries, Visit visit) {
    for (first_ = 0; first_ < a_.keys; first_ += kTileKeys) {
      DescribeTile();
      bool read = false;
      for (int s = 0; s < strip_count; ++s) {
        const Strip& strip = strips[s];
        if (!ChooseRun(strip)) continue;
        int shown = a_.mask.data ? CountShown(strip) : strip.count * run.count;
        if (shown == 0) continue;
        if (!read) ReadKeysAndValues();
        read = true;
        const int skipped = run.first - first_;
        run.keys = tile_.keys.Skip(skipped, 0);
        run.values = tile_.values.Skip(skipped, 0);
        run.transposed = tile_.transposed.Skip(0, skipped);
        products.Multiply<false>(run.keys, queries[s], a_.key_dim, AsColumns(logits, run.rows));
        if (!ScalesQueries(a_)) Scale(logits, run.rows * kStripQueries, a_.scale);
        if (a_.bias.data) AddBias(strip);
        if (a_.cap > 0) Cap(logits, run.rows * kStripQueries, a_.cap);
        ApplyTags(strip);
        if (shown < strip.count * run.count) ApplyMask(strip);
        visit(s);
      }
    }
  }

  // What dropout multiplies the probabilities of the run's key j by, for the queries from i on.
  TE_PRAXIS_INLINE Floats Kept(const Strip& strip, int j, int i) const {
    Bits bits = Scramble(Load<Bits>(strip.noise + i) + run.noise[j]);
    return bits >= a_.drop_below ? Splat(a_.kept_scale) : Floats{};
  }

  const Products products;
  float* const logits;  // [run.rows, kStripQueries]
  Strip strips[kMaxStrips];
  int strip_count = 0;
  KeyRun run{};

 private:
  void DescribeTile() {
    count_ = Min(kTileKeys, a_.keys - first_);
    for (int j = 0; j < Side(count_); ++j) {
      const Span key = Span::Of(a_.KeyTag(head_.example, first_ + j));
      spans_[j / kGroupKeys] = j % kGroupKeys ? spans_[j / kGroupKeys].With(key) : key;
    }
  }

  // False if the strip sees none of the tile.
  bool ChooseRun(const Strip& strip) {
    int begin = 0, end = Side(count_);
    while (begin < end && SeesNone(strip.span, spans_[begin / kGroupKeys])) begin += kGroupKeys;
    while (begin < end && SeesNone(strip.span, spans_[end / kGroupKeys - 1])) end -= kGroupKeys;
    run.first = first_ + begin;
    run.count = Min(end, count_) - begin;
    run.rows = end - begin;
    run.noise = noise_ + begin;
    return begin < end;
  }

  void ReadKeysAndValues() {
    const int64_t row = a_.KeyRow(head_.example, first_, head_.index / a_.heads_per_kv());
    ReadTile(a_.dtype, a_.k, row, a_.kv_heads, a_.key_dim, count_, Side(count_), keys_);
    ReadTile(a_.dtype, a_.v, row, a_.kv_heads, a_.value_dim, count_, Side(count_), values_);
    const Matrix keys = AsRows(keys_, count_, a_.key_dim),
                 values = AsRows(values_, count_, a_.value_dim);
    tile_.transposed =
        products.TransposedLeft(pass_ == Pass::kForward ? values : keys, transposed_);
    tile_.keys = products.Left(keys, keys_);
    if (pass_ == Pass::kBackward) tile_.values = products.Left(values, values_);
    for (int j = 0; a_.seeds && j < kTileKeys; ++j) {
      uint32_t seed = a_.seeds[(head_.example * a_.heads + head_.index) * 2 + 1];
      noise_[j] = Noise(seed, a_.KeyTag(head_.example, first_ + j).index);
    }
  }

  template <class T>
  T* TileRow(const Broadcast<T>& array, int64_t query) const {
    return array.Matrix(head_.example, head_.index) + query * array.row_stride() + run.first;
  }

  int CountShown(const Strip& strip) const {
    int shown = 0;
    for (int i = 0; i < strip.count; ++i) {
      const uint8_t* row = TileRow(a_.mask, strip.first + i);
      for (int j = 0; j < run.count; ++j) shown += row[j] != 0;
    }
    return shown;
  }

  void AddBias(const Strip& strip) {
    for (int i = 0; i < strip.count; ++i) {
      const float* row = TileRow(a_.bias, strip.first + i);
      for (int j = 0; j < run.count; ++j) logits[j * kStripQueries + i] += row[j];
    }
  }

  void ApplyTags(const Strip& strip) {
    for (int group = 0; group < run.rows; group += kGroupKeys) {
      if (SeesAll(strip.span, spans_[(run.first - first_ + group) / kGroupKeys])) continue;
      for (int j = group; j < group + kGroupKeys; ++j) {
        Tag key = a_.KeyTag(head_.example, run.first + j);
        float* row = logits + j * kStripQueries;
        for (int i = 0; i < kStripQueries; i += kLanes) {
          Ints position = Load<Ints>(strip.position + i);
          Ints sees = (Load<Ints>(strip.segment + i) == key.segment) & (position >= key.first) &
                      (position <= key.last);
          Store(row + i, sees ? Load(row + i) : Splat(-kInfinity));
        }
      }
    }
  }

  void ApplyMask(const Strip& strip) {
    for (int i = 0; i < strip.count; ++i) {
      const uint8_t* row = TileRow(a_.mask, strip.first + i);
      for (int j = 0; j < run.count; ++j) {
        float& logit = logits[j * kStripQueries + i];
        logit = row[j] ? logit : -kInfinity;
      }
    }
  }

  const AttentionArgs& a_;
  const Pass pass_;
  Head head_{};
  float *const keys_, *const values_, *const transposed_;
  KeyRun tile_{};
  int32_t first_ = 0, count_ = 0;  // the current tile's keys
  Span spans_[kTileKeys / kGroupKeys];
  uint32_t noise_[kTileKeys];
};

// Reads a strip of q as both [queries, key_dim] and [key_dim, queries].
inline void PackQueries(const AttentionArgs& a, Head head, const Strip& strip, float* rows,
                        float* columns) {
  strip.Read(a, head, a.q, a.key_dim, rows);
  for (int i = 0; ScalesQueries(a) && i < strip.count; ++i) {
    Scale(rows + i * RowStride(a.key_dim), a.key_dim, a.scale);
  }
  TransposeStrip(rows, a.key_dim, columns);
}

}  // namespace te_praxis::TE_PRAXIS_ISA
