// Attention backward. Each gradient has one owner and no atomics, so results are the same from
// run to run. The price is that the logits are computed once for dq and once for dk and dv.
#include "native/attention/cuda_logits.cuh"

namespace te_praxis::cuda {
namespace {

constexpr int kLanesPerRow = 8;

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    RowStatisticsKernel(AttentionArgs a, Workspace w, bool aligned) {
  // Padded rows are a whole number of blocks.
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanesPerRow;
  const int64_t head = row / w.padded_queries, query = row % w.padded_queries;
  const int64_t start = a.QueryRow(head / a.heads, query, head % a.heads) * a.value_dim;
  const int dim = query < a.queries ? a.value_dim : 0;
  float expected = 0;
  for (int column = threadIdx.x % kLanesPerRow * 8; column < dim; column += kLanesPerRow * 8) {
    const auto out = Pack<kType>::Read(a.out, start + column, dim - column, aligned);
    const auto dout = Pack<kType>::Read(a.dout, start + column, dim - column, aligned);
#pragma unroll
    for (int i = 0; i < 8; ++i) expected += out[i] * dout[i];
  }
  for (int gap = kLanesPerRow / 2; gap > 0; gap /= 2) {
    expected += __shfl_xor_sync(kWholeWarp, expected, gap);
  }
  if (threadIdx.x % kLanesPerRow == 0) {
    const float lse = dim ? a.lse[head * a.queries + query] : -kInfinity;
    // +infinity gives probabilities of 0.
    w.statistics[row] = {lse == -kInfinity ? kInfinity : lse * kLog2E, expected};
  }
}

enum class Wanted { kQueries, kKeysAndValues, kBias };

constexpr int kRows = 16 * kWarps;

template <Wanted kWanted, int kDim>
struct Shape {
  static constexpr bool kKeyRows = kWanted == Wanted::kKeysAndValues;
  static constexpr int kColumns =
      kDim <= (kKeyRows ? 64 : 128) && kWanted != Wanted::kBias ? 64 : 32;
  // dk and dv of 256 features do not fit in registers, so two blocks take half each.
  static constexpr int kFeatures = kKeyRows ? Min(kDim, 128) : kDim, kPieces = kDim / kFeatures;
  static constexpr int kSharedBytes = 2 * (kRows + kColumns) * kDim * 2 + kColumns * sizeof(float2);
};

// A block keeps kRows rows of (q, dout) and streams tiles of (k, v) past them, or the reverse.
// "Left" tiles are those it keeps, "right" those it streams; "first" are q or k.
template <DType kType, int kDim, Wanted kWanted>
class BackwardBlock {
  using S = Shape<kWanted, kDim>;
  static constexpr bool kKeyRows = S::kKeyRows;
  using Walk = Logits<kKeyRows, kRows, S::kColumns>;

 public:
  TE_PRAXIS_DEVICE BackwardBlock(const AttentionArgs& a, const Workspace& workspace, int tile,
                                 int first_feature, bool aligned)
      : a_(a),
        workspace_(workspace),
        tile_(tile),
        first_feature_(first_feature),
        aligned_(aligned) {}

  // Adds one head's share to this block's gradient.
  TE_PRAXIS_DEVICE void Add(Head head) {
    Walk logits(a_, workspace_, head, tile_);
    if (!logits.Next()) return;
    const float2* statistics = workspace_.statistics + head.flat(a_) * workspace_.padded_queries;
    const float2 of_rows[2] = {kKeyRows ? float2{} : statistics[logits.Row(0)],
                               kKeyRows ? float2{} : statistics[logits.Row(1)]};
    const HeadRows first = First<!kKeyRows>(head), second = Second<!kKeyRows>(head);

    __syncthreads();  // the previous head's tiles are done with
    left_first_.StartReading(First<kKeyRows>(head), tile_ * kRows, aligned_);
    left_second_.StartReading(Second<kKeyRows>(head), tile_ * kRows, aligned_);
    right_second_.StartReading(second, logits.place().first, aligned_);
    for (bool more = true; more;) {
      const auto place = logits.place();
      WaitForCopies();
      __syncthreads();  // the second tile is here, and the last first tile is done with
      right_first_.StartReading(first, place.first, aligned_);
      if (kKeyRows && threadIdx.x < S::kColumns / 2) {
        CopyAsync(of_columns_ + 2 * threadIdx.x, statistics + place.first + 2 * threadIdx.x, true);
      }
      more = logits.Next();
      auto gradients = RowProducts(left_second_, right_second_);
      WaitForCopies();
      __syncthreads();  // the first tile is here
      if (more && !kKeyRows) right_second_.StartReading(second, logits.place().first, aligned_);

      auto weights = RowProducts(left_first_, right_first_);
      Differentiate(logits, place, of_rows, weights, gradients);
      if constexpr (kKeyRows) {
        AddWeightedRows(second_sums_, weights, right_second_, first_feature_);
        __syncthreads();  // the second tile is done with
        if (more) right_second_.StartReading(second, logits.place().first, aligned_);
      }
      if constexpr (kWanted == Wanted::kBias) {
        // The same thread has the same element for every head.
        logits.EachStored(gradients, place, a_.dbias, [](float x, float& sum) { sum += x; });
      } else {
        AddWeightedRows(first_sums_, gradients, right_first_, first_feature_);
      }
    }
  }

  // Only a warp's own rows of the left tiles are reused, so no other warp need have finished.
  TE_PRAXIS_DEVICE void Write(Head head) {
    first_sums_.Each([&](float& x, int, int) { x *= a_.scale; });
    auto write = [&](auto& sums, HeadRows to) {
      left_first_.WriteThrough(sums, to, tile_ * kRows, first_feature_, aligned_);
    };
    if constexpr (kKeyRows) {
      write(first_sums_, head.Keys(a_, a_.dk, a_.key_dim));
      write(second_sums_, head.Keys(a_, a_.dv, a_.value_dim));
    } else {
      write(first_sums_, head.Queries(a_, a_.dq, a_.key_dim));
    }
  }

 private:
  template <bool kKeys>
  TE_PRAXIS_DEVICE HeadRows First(Head head) const {
    return kKeys ? head.Keys(a_, a_.k, a_.key_dim) : head.Queries(a_, a_.q, a_.key_dim);
  }
  template <bool kKeys>
  TE_PRAXIS_DEVICE HeadRows Second(Head head) const {
    return kKeys ? head.Keys(a_, a_.v, a_.value_dim) : head.Queries(a_, a_.dout, a_.value_dim);
  }

  // Turns q.k into probabilities after dropout, and dout.v into the gradients of logits.
  TE_PRAXIS_DEVICE void Differentiate(const Walk& logits, typename Walk::Place place,
                                      const float2 (&of_rows)[2], typename Walk::Values& weights,
                                      typename Walk::Values& gradients) const {
    logits.Finish(weights, place);
    const float to_log2 = logits.unit() * kLog2E, inverse_cap = a_.cap > 0 ? Reciprocal(a_.cap) : 0;
    auto differentiate = [&](float& x, int r, int c, float kept) {
      const float2 query = kKeyRows ? of_columns_[weights.ColumnOf(c)] : of_rows[r];
      const float probability = Exp2(x * to_log2 - query.x);
      const float tanh = fmaxf(x * inverse_cap, -1);  // finite where masked
      gradients(r, c) = probability * (gradients(r, c) * kept - query.y) * (1 - tanh * tanh);
      x = probability * kept;
    };
    if (a_.seeds) {
      logits.EachKept(weights, place, differentiate);
    } else {
      weights.Each([&](float& x, int r, int c) { differentiate(x, r, c, 1.f); });
    }
  }

  const AttentionArgs& a_;
  const Workspace& workspace_;
  const int tile_, first_feature_;
  const bool aligned_;
  const Tile<kType, kRows, kDim> left_first_{SharedMemory()};
  const Tile<kType, kRows, kDim> left_second_{left_first_.memory + left_first_.kBytes};
  const Tile<kType, S::kColumns, kDim> right_first_{left_second_.memory + left_second_.kBytes};
  const Tile<kType, S::kColumns, kDim> right_second_{right_first_.memory + right_first_.kBytes};
  float2* const of_columns_ =
      reinterpret_cast<float2*>(right_second_.memory + right_second_.kBytes);
  Fragment<1, S::kFeatures> first_sums_{}, second_sums_{};
};

template <DType kType, int kDim, Wanted kWanted>
__global__ void __launch_bounds__(kThreads, 2)
    AttentionBackwardKernel(const __grid_constant__ AttentionArgs a,
                            const __grid_constant__ Workspace workspace, bool aligned) {
  using S = Shape<kWanted, kDim>;
  const int tiles = ((S::kKeyRows ? a.keys : a.queries) + kRows - 1) / kRows;
  const int order = blockIdx.x / S::kPieces % tiles, owner = blockIdx.x / S::kPieces / tiles;
  // Early keys and late queries have the most work under a causal mask, so they go first.
  BackwardBlock<kType, kDim, kWanted> block(a, workspace, S::kKeyRows ? order : tiles - 1 - order,
                                            blockIdx.x % S::kPieces * S::kFeatures, aligned);
  if constexpr (kWanted == Wanted::kQueries) {
    const Head head{owner / a.heads, owner % a.heads, owner % a.heads / a.heads_per_kv()};
    block.Add(head);
    block.Write(head);
  } else if constexpr (kWanted == Wanted::kKeysAndValues) {
    const int example = owner / a.kv_heads, kv_index = owner % a.kv_heads;
    for (int i = 0; i < a.heads_per_kv(); ++i) {
      block.Add({example, kv_index * a.heads_per_kv() + i, kv_index});
    }
    block.Write({example, 0, kv_index});
  } else {
    const BiasUsers users(a, owner);
    for (int example = users.first_example; example < users.first_example + users.examples;
         ++example) {
      for (int index = users.first_head; index < users.first_head + users.heads; ++index) {
        block.Add({example, index, index / a.heads_per_kv()});
      }
    }
  }
}

template <Wanted kWanted>
LaunchError LaunchBackward(const AttentionArgs& a, const Workspace& workspace, int64_t owners,
                           void* stream) {
  return WithTypeAndDim(a, workspace, [&](auto type, auto dim) {
    constexpr int kDim = decltype(dim)::value;
    using S = Shape<kWanted, kDim>;
    Grid grid{owners * CeilDiv(S::kKeyRows ? a.keys : a.queries, kRows) * S::kPieces,
              dim3(kThreads), S::kSharedBytes};
    return Launch(AttentionBackwardKernel<decltype(type)::value, kDim, kWanted>, grid, stream, a,
                  workspace, AllAligned(a));
  });
}

LaunchError Prepare(const AttentionArgs& a, const Workspace& workspace, void* stream) {
  return WithTypeAndDim(a, workspace, [&](auto type, auto) {
    if (LaunchError error = SummariseTags(a, workspace, stream)) return error;
    Grid grid{a.examples * a.heads * workspace.padded_queries * kLanesPerRow / kThreads,
              dim3(kThreads)};
    return Launch(RowStatisticsKernel<decltype(type)::value>, grid, stream, a, workspace,
                  AllAligned(a));
  });
}

}  // namespace

LaunchError AttentionBackward(const AttentionArgs& a, void* stream) {
  const Workspace workspace(a, true);
  LaunchError error = Prepare(a, workspace, stream);
  if (!error) error = LaunchBackward<Wanted::kQueries>(a, workspace, a.examples * a.heads, stream);
  if (error) return error;
  return LaunchBackward<Wanted::kKeysAndValues>(a, workspace, a.examples * a.kv_heads, stream);
}

LaunchError AttentionBiasGradient(const AttentionArgs& a, void* stream) {
  const Workspace workspace(a, true);
  const int64_t matrices = BiasUsers::Matrices(a),
                bytes = matrices * a.queries * a.keys * sizeof(float);
  LaunchError error = Prepare(a, workspace, stream);
  if (!error) error = Zero(a.dbias.data, bytes, stream);
  return error ? error : LaunchBackward<Wanted::kBias>(a, workspace, matrices, stream);
}

}  // namespace te_praxis::cuda
