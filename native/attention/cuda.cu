// Attention forward. A block owns a tile of queries, and each warp some rows of it. Values load
// while logits are computed, and the next keys load while values are weighed.
#include "native/attention/cuda_logits.cuh"

namespace te_praxis::cuda {
namespace {

// A warp summarises one run of tags.
__global__ void __launch_bounds__(kThreads) SummariseTagsKernel(AttentionArgs a, Workspace w) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + Warp();
  const int64_t example = warp / (w.query_runs + w.key_runs);
  if (example >= a.examples) return;
  const int run = warp % (w.query_runs + w.key_runs), key_run = run - w.query_runs;
  Span span = Span::Of(key_run < 0 ? a.QueryTag(example, run * kSpanTokens + Lane())
                                   : a.KeyTag(example, key_run * kSpanTokens + Lane()));
  for (int gap = 16; gap > 0; gap /= 2) {
    auto other = [gap](auto value) { return __shfl_xor_sync(kWholeWarp, value, gap); };
    span = span.With({other(span.min_segment), other(span.max_segment), other(span.min_first),
                      other(span.max_first), other(span.min_last), other(span.max_last)});
  }
  if (Lane() != 0) return;
  (key_run < 0 ? w.query_spans[example * w.query_runs + run]
               : w.key_spans[example * w.key_runs + key_run]) = span;
}

// Two bands a warp halve the traffic from shared memory, where the registers allow it.
template <int kDim>
constexpr int kQueries = kDim <= 128 ? 128 : 64;
template <int kDim>
constexpr int kKeys = kDim <= 64 ? 64 : 32;

// Combines the four lanes that share a row.
template <class Combine>
TE_PRAXIS_DEVICE float AcrossRow(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return combine(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

template <DType kType, int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    AttentionForwardKernel(const __grid_constant__ AttentionArgs a,
                           const __grid_constant__ Workspace workspace, bool aligned) {
  constexpr int kRows = kQueries<kDim>, kColumns = kKeys<kDim>;
  const Tile<kType, kRows, kDim> queries{SharedMemory()};
  const Tile<kType, kColumns, kDim> keys{queries.memory + queries.kBytes},
      values{keys.memory + keys.kBytes};

  // Late tiles see the most keys, so they go first.
  const int tiles = (a.queries + kRows - 1) / kRows, tile = tiles - 1 - blockIdx.x % tiles;
  const int index = blockIdx.x / tiles % a.heads;
  const Head head{int(blockIdx.x / tiles / a.heads), index, index / a.heads_per_kv()};
  const HeadRows k = head.Keys(a, a.k, a.key_dim), v = head.Keys(a, a.v, a.value_dim);
  Logits<false, kRows, kColumns> logits(a, workspace, head, tile);

  Fragment<kRows / kWarps / 16, kDim> out{};
  constexpr int kOwnRows = decltype(out)::kOwnRows;
  const float to_log2 = logits.unit() * kLog2E;
  float peak[kOwnRows], sum[kOwnRows];  // the peak in base 2; this lane's share of the sum
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    peak[r] = a.sinks ? a.sinks[head.flat(a)] * kLog2E : -kInfinity;
    sum[r] = a.sinks && Lane() % 4 == 0;
  }

  bool more = logits.Next();
  if (more) {
    queries.StartReading(head.Queries(a, a.q, a.key_dim), tile * kRows, aligned);
    keys.StartReading(k, logits.place().first, aligned);
  }
  while (more) {
    const auto place = logits.place();
    WaitForCopies();
    __syncthreads();  // the keys are here, and the last values are done with
    values.StartReading(v, place.first, aligned);
    more = logits.Next();
    auto weights = RowProducts(queries, keys);
    WaitForCopies();
    __syncthreads();  // the values are here, and the keys are done with
    if (more) keys.StartReading(k, logits.place().first, aligned);

    logits.Finish(weights, place);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float top = weights(r, 0);
#pragma unroll
      for (int c = 1; c < weights.kOwnColumns; ++c) top = fmaxf(top, weights(r, c));
      top = fmaxf(peak[r], to_log2 * AcrossRow(top, [](float x, float y) { return fmaxf(x, y); }));
      const float base = top == -kInfinity ? 0 : top, decay = Exp2(peak[r] - base);
      peak[r] = top;
      sum[r] *= decay;
#pragma unroll
      for (int c = 0; c < weights.kOwnColumns; ++c)
        sum[r] += weights(r, c) = Exp2(weights(r, c) * to_log2 - base);
#pragma unroll
      for (int c = 0; c < out.kOwnColumns; ++c) out(r, c) *= decay;
    }
    if (a.seeds) logits.EachKept(weights, place, [](float& x, int, int, float kept) { x *= kept; });
    AddWeightedRows(out, weights, values);
  }

#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const float total = AcrossRow(sum[r], [](float x, float y) { return x + y; });
    const float inverse = total == 0 ? 0 : Reciprocal(total);
#pragma unroll
    for (int c = 0; c < out.kOwnColumns; ++c) out(r, c) *= inverse;
    if (Lane() % 4 == 0 && logits.Row(r) < a.queries) {
      a.lse[head.flat(a) * a.queries + logits.Row(r)] = (peak[r] + log2f(total)) * (1 / kLog2E);
    }
  }
  queries.WriteThrough(out, head.Queries(a, a.out, a.value_dim), tile * kRows, 0, aligned);
}

}  // namespace

LaunchError SummariseTags(const AttentionArgs& a, const Workspace& w, void* stream) {
  Grid grid{CeilDiv(a.examples * (w.query_runs + w.key_runs), kWarps), dim3(kThreads)};
  return Launch(SummariseTagsKernel, grid, stream, a, w);
}

LaunchError AttentionForward(const AttentionArgs& a, void* stream) {
  const Workspace workspace(a, false);
  return WithTypeAndDim(a, workspace, [&](auto type, auto dim) {
    constexpr int kDim = decltype(dim)::value;
    if (LaunchError error = SummariseTags(a, workspace, stream)) return error;
    Grid grid{a.examples * a.heads * CeilDiv(a.queries, kQueries<kDim>), dim3(kThreads),
              (kQueries<kDim> + 2 * kKeys<kDim>)*kDim * 2};
    return Launch(AttentionForwardKernel<decltype(type)::value, kDim>, grid, stream, a, workspace,
                  AllAligned(a));
  });
}

}  // namespace te_praxis::cuda
