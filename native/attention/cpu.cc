#include "native/attention/cpu_tiles.h"

namespace te_praxis::TE_PRAXIS_ISA {
namespace {

constexpr int kStripVectors = kStripQueries / kLanes;

template <class Worker>
int64_t WorkerFloats(const AttentionArgs& a) {
  Carver carver(nullptr);
  Worker worker(a, carver);
  return carver.used();
}

class Forward {
 public:
  Forward(const AttentionArgs& a, Carver& carver)
      : a_(a),
        walk_(a, Pass::kForward, carver),
        queries_(carver.Take(kMaxStrips * ColumnFloats(a.key_dim))),
        totals_(carver.Take(kMaxStrips * ColumnFloats(a.value_dim))),
        rows_(carver.Take(RowFloats(Max(a.key_dim, a.value_dim)))) {}

  void Run(Block block) {
    const Head head = block.head;
    const Products& products = walk_.products;
    walk_.Start(block);
    Operand queries[kMaxStrips];
    for (int s = 0; s < walk_.strip_count; ++s) {
      float* columns = queries_ + s * ColumnFloats(a_.key_dim);
      PackQueries(a_, head, walk_.strips[s], rows_, columns);
      queries[s] = products.Right(AsColumns(columns, a_.key_dim), columns);
      Fill(Totals(s), ColumnFloats(a_.value_dim), 0);
      float sink = a_.sinks ? a_.sinks[head.example * a_.heads + head.index] : -kInfinity;
      Fill(peak_[s], kStripQueries, sink);
      Fill(sum_[s], kStripQueries, a_.sinks ? 1 : 0);
    }
    walk_.Each(queries, [&](int s) {
      Weigh(s);
      const KeyRun& run = walk_.run;
      const Operand weights = products.Right(AsColumns(walk_.logits, run.rows), walk_.logits);
      products.Multiply<true>(run.transposed, weights, run.count,
                              {Totals(s), a_.value_dim, kStripQueries, kStripQueries});
    });
    for (int s = 0; s < walk_.strip_count; ++s) Finish(head, s);
  }

 private:
  float* Totals(int s) const { return totals_ + s * ColumnFloats(a_.value_dim); }

  // Turns logits into weights relative to the running peak, and rescales what came before.
  void Weigh(int s) {
    float *logits = walk_.logits, *totals = Totals(s);
    const int rows = walk_.run.rows;
    Floats peak[kStripVectors];
    for (int v = 0; v < kStripVectors; ++v) peak[v] = Load(peak_[s] + v * kLanes);
    for (int j = 0; j < rows * kStripQueries; j += kStripQueries) {
      for (int v = 0; v < kStripVectors; ++v) peak[v] = Max(peak[v], Load(logits + j + v * kLanes));
    }
    for (int i = 0; i < kStripQueries; i += kLanes) {
      Floats base = peak[i / kLanes] == -kInfinity ? Floats{} : peak[i / kLanes];
      Floats decay = ExpOfBounded(Load(peak_[s] + i) - base), sum{};
#pragma GCC unroll 4
      for (int j = i; j < rows * kStripQueries; j += kStripQueries) {
        Floats weight = ExpOfBounded(Load(logits + j) - base);
        Store(logits + j, weight);
        sum += weight;
      }
      Store(peak_[s] + i, peak[i / kLanes]);
      Store(sum_[s] + i, Load(sum_[s] + i) * decay + sum);
      if (All(decay == 1.f)) continue;  // no peak rose, as is usual after the first tiles
      for (int64_t d = i, end = a_.value_dim * kStripQueries; d < end; d += kStripQueries) {
        Store(totals + d, Load(totals + d) * decay);
      }
    }
    for (int j = 0; a_.seeds && j < rows; ++j) {
      float* row = logits + j * kStripQueries;
      for (int i = 0; i < kStripQueries; i += kLanes) {
        Store(row + i, Load(row + i) * walk_.Kept(walk_.strips[s], j, i));
      }
    }
  }

  void Finish(Head head, int s) {
    const Strip& strip = walk_.strips[s];
    const int64_t first = (head.example * a_.heads + head.index) * a_.queries + strip.first;
    float inverse[kStripQueries];
    for (int i = 0; i < strip.count; ++i) {
      inverse[i] = sum_[s][i] == 0 ? 0 : 1 / sum_[s][i];
      a_.peak[first + i] = peak_[s][i];
      a_.log_sum[first + i] = sum_[s][i] == 0 ? 0 : __builtin_logf(sum_[s][i]);
    }
    strip.Write(a_, head, Totals(s), inverse, a_.value_dim, rows_, a_.out);
  }

  const AttentionArgs& a_;
  KeyWalk walk_;
  float *queries_, *totals_, *rows_;
  float peak_[kMaxStrips][kStripQueries], sum_[kMaxStrips][kStripQueries];
};

// Float32 sums for one key/value head: dk, then dv, in whole tiles.
struct KeyGradients {
  static int64_t Floats(const AttentionArgs& a) {
    return RoundUp(a.keys, kTileKeys) * (Side(a.key_dim) + Side(a.value_dim));
  }
  KeyGradients(const AttentionArgs& a, float* memory)
      : dk(memory), dv(dk + RoundUp(a.keys, kTileKeys) * Side(a.key_dim)) {}

  void Write(const AttentionArgs& a, int64_t example, int64_t kv_head) const {
    for (int64_t key = 0; key < a.keys; ++key) {
      int64_t row = a.KeyRow(example, key, kv_head);
      if (!ScalesQueries(a)) Scale(dk + key * Side(a.key_dim), a.key_dim, a.scale);
      WriteRow(a.dtype, a.dk, row * a.key_dim, a.key_dim, dk + key * Side(a.key_dim));
      WriteRow(a.dtype, a.dv, row * a.value_dim, a.value_dim, dv + key * Side(a.value_dim));
    }
  }

  float *dk, *dv;
};

class Backward {
 public:
  Backward(const AttentionArgs& a, Carver& carver)
      : a_(a),
        walk_(a, Pass::kBackward, carver),
        dlogits_(carver.Take(kLogits)),
        paired_dlogits_(carver.Take(kLogits / 2)),
        q_rows_(carver.Take(kMaxStrips * RowFloats(a.key_dim))),
        q_columns_(carver.Take(kMaxStrips * ColumnFloats(a.key_dim))),
        dout_rows_(carver.Take(kMaxStrips * RowFloats(a.value_dim))),
        dout_columns_(carver.Take(kMaxStrips * ColumnFloats(a.value_dim))),
        dq_(carver.Take(kMaxStrips * ColumnFloats(a.key_dim))),
        row_(carver.Take(a.value_dim)) {}

  // Writes a block's dq, and adds its share of dk and dv.
  void Run(Block block, KeyGradients sums) {
    const int64_t h = a_.key_dim, v = a_.value_dim;
    Pack(block);
    Fill(dq_, walk_.strip_count * ColumnFloats(h), 0);
    walk_.Each(q_transposed_, [&](int s) {
      Differentiate(s);
      const Products& products = walk_.products;
      const KeyRun& run = walk_.run;
      const int64_t queries = walk_.strips[s].count;
      const Matrix dlogits = AsColumns(dlogits_, run.rows);
      const Operand by_query = products.Right(dlogits, paired_dlogits_);
      const Operand by_key = products.Left(dlogits, dlogits_);
      const Operand weights = products.Left(AsColumns(walk_.logits, run.rows), walk_.logits);
      products.Multiply<true>(run.transposed, by_query, run.count,
                              {dq_ + s * ColumnFloats(h), h, kStripQueries, kStripQueries});
      products.Multiply<true>(by_key, q_[s], queries,
                              {sums.dk + run.first * Side(h), run.rows, h, Side(h)});
      products.Multiply<true>(weights, dout_[s], queries,
                              {sums.dv + run.first * Side(v), run.rows, v, Side(v)});
    });
    float scales[kStripQueries];
    Fill(scales, kStripQueries, a_.scale);
    for (int s = 0; s < walk_.strip_count; ++s) {
      walk_.strips[s].Write(a_, block.head, dq_ + s * ColumnFloats(h), scales, h, q_rows_, a_.dq);
    }
  }

  // Adds a block's logit gradients to a [queries, keys] matrix.
  void AddToBias(Block block, float* dbias) {
    Pack(block);
    walk_.Each(q_transposed_, [&](int s) {
      Differentiate(s);
      const Strip& strip = walk_.strips[s];
      for (int64_t i = 0; i < strip.count; ++i) {
        float* row = dbias + (strip.first + i) * a_.keys + walk_.run.first;
        for (int j = 0; j < walk_.run.count; ++j) row[j] += dlogits_[j * kStripQueries + i];
      }
    });
  }

 private:
  void Pack(Block block) {
    const int64_t h = a_.key_dim, v = a_.value_dim;
    const Head head = block.head;
    walk_.Start(block);
    const int64_t first = (head.example * a_.heads + head.index) * a_.queries;
    for (int s = 0; s < walk_.strip_count; ++s) {
      const Strip& strip = walk_.strips[s];
      float *q = q_rows_ + s * RowFloats(h), *q_columns = q_columns_ + s * ColumnFloats(h);
      float *dout = dout_rows_ + s * RowFloats(v),
            *dout_columns = dout_columns_ + s * ColumnFloats(v);
      PackQueries(a_, head, strip, q, q_columns);
      strip.Read(a_, head, a_.dout, v, dout);
      TransposeStrip(dout, v, dout_columns);
      Fill(peak_[s], kStripQueries, kInfinity);  // gives probabilities of 0
      Fill(log_sum_[s], kStripQueries, 0);
      Fill(expected_[s], kStripQueries, 0);
      for (int i = 0; i < strip.count; ++i) {
        ReadRow(a_.dtype, a_.out, a_.QueryRow(head.example, strip.first + i, head.index) * v, v,
                row_);
        Floats products{};
        for (int64_t d = 0; d < v; d += kLanes)
          products += Load(row_ + d) * Load(dout + i * RowStride(v) + d);
        expected_[s][i] = Sum(products);
        const int64_t query = first + strip.first + i;
        if (a_.peak[query] != -kInfinity) peak_[s][i] = a_.peak[query];
        log_sum_[s][i] = a_.log_sum[query];
      }
      q_[s] = walk_.products.Right(AsRows(q, kStripQueries, h), q);
      q_transposed_[s] = walk_.products.Right(AsColumns(q_columns, h), q_columns);
      dout_[s] = walk_.products.Right(AsRows(dout, kStripQueries, v), dout);
      dout_transposed_[s] = walk_.products.Right(AsColumns(dout_columns, v), dout_columns);
    }
  }

  // Leaves the probabilities, after dropout, in the walk's logits, and fills dlogits_.
  void Differentiate(int s) {
    walk_.products.Multiply<false>(walk_.run.values, dout_transposed_[s], a_.value_dim,
                                   AsColumns(dlogits_, walk_.run.rows));
    float *logits = walk_.logits, *dlogits = dlogits_;
    const float inverse_cap = a_.cap > 0 ? 1 / a_.cap : 0;
    const bool dropout = a_.seeds;
    const int rows = walk_.run.rows;
    for (int i = 0; i < kStripQueries; i += kLanes) {
      const Floats peak = Load(peak_[s] + i), log_sum = Load(log_sum_[s] + i);
      const Floats expected = Load(expected_[s] + i);
#pragma GCC unroll 4
      for (int j = 0; j < rows; ++j) {
        const int at = j * kStripQueries + i;
        Floats logit = Load(logits + at), probability = ExpOfBounded(logit - peak - log_sum);
        Floats kept = dropout ? walk_.Kept(walk_.strips[s], j, i) : Splat(1);
        Floats dlogit = probability * (Load(dlogits + at) * kept - expected);
        if (inverse_cap > 0) {
          Floats tanh = AtLeast(-1, logit * inverse_cap);  // finite where masked
          dlogit *= 1.f - tanh * tanh;
        }
        Store(logits + at, probability * kept);
        Store(dlogits + at, dlogit);
      }
    }
  }

  const AttentionArgs& a_;
  KeyWalk walk_;
  float *dlogits_, *paired_dlogits_, *q_rows_, *q_columns_, *dout_rows_, *dout_columns_, *dq_,
      *row_;
  Operand q_[kMaxStrips], q_transposed_[kMaxStrips], dout_[kMaxStrips],
      dout_transposed_[kMaxStrips];
  float peak_[kMaxStrips][kStripQueries], log_sum_[kMaxStrips][kStripQueries];
  float expected_[kMaxStrips][kStripQueries];  // dout . out
};

}  // namespace

CpuJob* AttentionForward(const AttentionArgs& a, int64_t threads) {
  const int64_t heads = a.examples * a.heads;
  const Blocks blocks(a, heads, threads);
  JobSize size{heads * blocks.count, WorkerFloats<Forward>(a)};
  return MakeJob(size, [=](int64_t task, JobMemory memory) {
    Carver carver(memory.worker);
    Head head{task % heads / a.heads, static_cast<int32_t>(task % a.heads)};
    // Late blocks see the most keys, so they go first.
    Forward(a, carver).Run(blocks.Of(head, blocks.count - 1 - task / heads));
  });
}

CpuJob* AttentionBackward(const AttentionArgs& a, int64_t threads) {
  // One task owns a key/value head's sums. With too few such heads to fill the threads, several
  // tasks share each head's queries, and the last to finish adds up their sums.
  const Blocks blocks(a, a.examples * a.heads, threads);
  const int64_t units = blocks.count * a.heads_per_kv(), owners = a.examples * a.kv_heads;
  const int64_t parts = Min(units, CeilDiv(2 * threads, owners));
  const int64_t own = WorkerFloats<Backward>(a), floats = KeyGradients::Floats(a);
  JobSize size = parts == 1 ? JobSize{owners, own + floats, 0, owners}
                            : JobSize{owners * parts, own, owners * parts * floats, owners};
  return MakeJob(size, [=](int64_t task, JobMemory memory) {
    const int64_t owner = task / parts, part = task % parts;
    const int64_t example = owner / a.kv_heads, kv_head = owner % a.kv_heads;
    float* all_sums = parts == 1 ? memory.worker + own : memory.shared + owner * parts * floats;
    float* sums = all_sums + part * floats;
    Fill(sums, floats, 0);
    Carver carver(memory.worker);
    Backward worker(a, carver);
    for (int64_t unit = part; unit < units; unit += parts) {
      int32_t head = kv_head * a.heads_per_kv() + unit % a.heads_per_kv();
      worker.Run(blocks.Of({example, head}, unit / a.heads_per_kv()), KeyGradients(a, sums));
    }
    if (FinishedLast(memory.counters + owner, parts)) {
      SumIntoFirst(all_sums, parts, floats);
      KeyGradients(a, all_sums).Write(a, example, kv_head);
    }
  });
}

CpuJob* AttentionBiasGradient(const AttentionArgs& a, int64_t threads) {
  const Blocks blocks(a, BiasUsers::Matrices(a), threads);
  JobSize size{BiasUsers::Matrices(a) * blocks.count, WorkerFloats<Backward>(a)};
  return MakeJob(size, [=](int64_t task, JobMemory memory) {
    const int64_t matrix = task / blocks.count;
    Block block = blocks.Of({}, task % blocks.count);
    float* dbias = a.dbias.data + matrix * a.queries * a.keys;
    Fill(dbias + int64_t{block.first} * a.keys, int64_t{block.count} * a.keys, 0);
    Carver carver(memory.worker);
    Backward worker(a, carver);
    const BiasUsers users(a, matrix);
    for (int64_t example = 0; example < users.examples; ++example) {
      for (int32_t head = 0; head < users.heads; ++head) {
        block.head = {users.first_example + example, users.first_head + head};
        worker.AddToBias(block, dbias);
      }
    }
  });
}

}  // namespace te_praxis::TE_PRAXIS_ISA
