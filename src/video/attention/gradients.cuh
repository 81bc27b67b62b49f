// The backward pass of video attention. With P = exp(scale Q K^T + bias - lse):
//
//     dS = P * (dO V^T - delta)        delta = rowsum(dO * O) - d_lse
//     dQ = scale dS K                  dK = scale dS^T Q                  dV = P^T dO
//
// A block holds some rows of (Q, dO) and streams (K, V), or the other way round and transposed.
// Either way each result is summed in one place, in a fixed order.
#pragma once

#include "device/products.cuh"
#include "video/attention/work.cuh"

namespace longwave::video {

/// The gradients that a block finds.
enum class Job : std::uint8_t { kQueries, kKeys, kValues, kKeysAndValues };

struct QueryFactors {
  float lse;  ///< in base 2; infinite for padding, and NaN for a bad request
  float delta;
};

inline constexpr int kFactorPadding = 128;

struct Backward {
  QueryFactors* factors;  ///< (B, NH, padded_queries)
  /// For fp16: the largest finite element of d_o and d_lse, by which dS is brought into range.
  unsigned* largest_gradient;
  MutableTokens results[2];  ///< dQ; or dK and dV, of which one may be null
  int padded_queries;
  int table_width;
  int slots;  ///< of a pool; 0 for the gradients of the new chunk
  bool one_pool;
  float scale;

  [[nodiscard]] __device__ QueryFactors* factors_of(const Problem& problem,
                                                    const TileOrigin& at) const {
    return factors + (std::int64_t{at.batch} * problem.heads + at.head) * padded_queries + at.token;
  }
};

/// A block's keys, and the tiles of queries that have read them: all of a request for the new
/// chunk, and for a slot those of each entry of the table that names it.
class KeyTask {
 public:
  bool cached;
  int keys;  ///< from the origin to the end of the frame or chunk
  TileOrigin origin;

  __device__ KeyTask(const Problem& problem, const Backward& backward, int block_keys)
      : cached(backward.slots > 0), problem_(problem), backward_(backward) {
    const int tokens = cached ? problem.frame_tokens : problem.queries;
    const unsigned tiles = ceil_div(tokens, block_keys);
    const int frame = static_cast<int>(blockIdx.x / tiles / problem.heads);
    origin = {.outer = cached ? frame / backward.slots : 0,
              .batch = cached ? frame % backward.slots : frame,
              .token = static_cast<int>(blockIdx.x % tiles) * block_keys,
              .head = static_cast<int>(blockIdx.x / tiles % problem.heads)};
    keys = tokens - origin.token;
    request_ = cached ? origin.outer : origin.batch;
  }

  /// Comes before `next`.
  [[nodiscard]] __device__ int count_tiles(int tile_queries) const {
    int readers = cached ? 0 : 1;
    for (KeyTask copy = *this; cached && copy.find_reader();) {
      ++readers;
    }
    return readers * ceil_div(problem_.queries, tile_queries);
  }

  /// The next tile of queries, and the bias with which they saw the keys.
  __device__ TileOrigin next(int tile_queries, float& bias) {
    if (cached && token_ == 0) {
      find_reader();
    }
    bias = cached ? problem_.bias_of(request_, frame_) : 0;
    const TileOrigin queries{.batch = request_, .token = token_, .head = origin.head};
    token_ = token_ + tile_queries < problem_.queries ? token_ + tile_queries : 0;
    return queries;
  }

 private:
  __device__ bool find_reader() {
    for (const int end = backward_.one_pool ? problem_.plan.batch : origin.outer + 1;
         request_ < end; ++request_, frame_ = -1) {
      // A bad request brings its NaN to every slot that it names.
      const int frames = problem_.plan.frames[request_];
      while (++frame_ < (frames < 0 ? backward_.table_width : frames)) {
        if (*problem_.table.at<int>(request_, frame_) == origin.batch) {
          return true;
        }
      }
    }
    return false;
  }

  const Problem& problem_;
  const Backward& backward_;
  int request_;
  int frame_ = -1;
  int token_ = 0;
};

/// A warpgroup's 64 rows. `C` has the element type T, kJob, kHeadDim, and kStreamed, the rows of a
/// streamed tile.
template <class C>
class Gradients {
 public:
  using T = typename C::T;
  using Own = Tile<T, kWarpgroupRows, C::kHeadDim>;
  using Streamed = Tile<T, C::kStreamed, C::kHeadDim>;
  static constexpr bool kThroughScores = C::kJob != Job::kValues;
  static constexpr bool kOfValues = C::kJob == Job::kValues || C::kJob == Job::kKeysAndValues;

  __device__ explicit Gradients(const Backward& backward) : backward_(backward) {
    if constexpr (kIsFloat16<T>) {
      unit_ = pow2_scale<2 - kBoost>(__uint_as_float(*backward.largest_gradient));
    }
  }

  /// With the rows of Q and K, and then with those of dO and V.
  __device__ void start_scores(const Own& own, const Streamed& streamed) {
    gemm_abt<Acc::kZeroInit>(Arch{}, scores_, own, streamed);
  }
  __device__ void start_d_weights(const Own& own, const Streamed& streamed) {
    if constexpr (kThroughScores) {
      gemm_abt<Acc::kZeroInit>(Arch{}, d_weights_, own, streamed);
    }
  }

  /// For rows that are queries. Returns when V has been read.
  __device__ void weigh_keys(const QueryFactors (&rows)[2], const KeyTile& tile) {
    const RowValues offset{tile.bias - rows[0].lse + kBoost, tile.bias - rows[1].lse + kBoost};
    exponentiate([&](int /*block*/) { return offset; });
    if (tile.keys < C::kStreamed) {
      mask_columns(scores_, tile.keys, 0);
    }
    differentiate([&](int /*block*/) { return RowValues{rows[0].delta, rows[1].delta}; });
  }

  /// For rows that are keys.
  __device__ void weigh_queries(const QueryFactors* columns, float bias) {
    const auto load = [&](int block, auto pick) {
      const auto* pairs = reinterpret_cast<const float4*>(columns + kFrag * block + column_of(0));
      const float4 left = pairs[0];
      const float4 right = pairs[4];
      return ColumnValues{pick(left.x, left.y), pick(left.z, left.w), pick(right.x, right.y),
                          pick(right.z, right.w)};
    };
    exponentiate([&](int block) {
      return load(block, [&](float lse, float) { return bias - lse + kBoost; });
    });
    if constexpr (kThroughScores) {
      differentiate(
          [&](int block) { return load(block, [](float, float delta) { return delta; }); });
    }
  }

  /// With the tiles that went to `start_scores` and `start_d_weights`. Returns when they are read.
  __device__ void add(const Streamed& first, const Streamed& second) {
    Fragment weights[kBlocks];
    Fragment d_scores[kBlocks];
    if constexpr (kOfValues) {
      round_to<T>(weights, scores_);
    }
    if constexpr (kThroughScores) {
      round_to<T>(d_scores, d_weights_);
      gemm_ab<Acc::kAdd>(Arch{}, sums_, d_scores, first);
    }
    if constexpr (kOfValues) {
      gemm_ab<Acc::kAdd>(Arch{}, d_values_, weights, second);
      gemm_wait<0>(Arch{}, d_values_);
    }
    if constexpr (kThroughScores) {
      gemm_wait<0>(Arch{}, sums_);
    }
  }

  template <int Warps>
  __device__ void write(const Problem& problem, const Task& task, int warp) {
    Softmax equal_weights;
    equal_weights.reference = {0, 0};
    if (task.complete<Warps>(problem, warp, sums_, equal_weights)) {
      write(problem, task.queries(kFrag * warp), problem.queries - task.first_query - kFrag * warp);
    }
  }

  __device__ void write(const Problem& problem, const KeyTask& task, int warp) {
    TileOrigin origin = task.origin;
    origin.token += kFrag * warp;
    write(problem, origin, task.keys - kFrag * warp);
  }

 private:
  static constexpr int kBlocks = C::kStreamed / kFrag;
  /// Weights are too large by 2^kBoost, which keeps those of many keys normal in fp16.
  static constexpr int kBoost = kIsFloat16<T> ? 8 : 0;

  template <class Offsets>
  __device__ void exponentiate(Offsets offsets) {
    const float scale = backward_.scale * std::numbers::log2e_v<float>;
    gemm_wait<kThroughScores ? 1 : 0>(Arch{}, scores_);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const auto offset = offsets(j);
      scores_[j] =
          generate([&](int e) { return fast_exp2(fmaf(scores_[j][e], scale, offset[e])); });
    }
  }

  template <class Deltas>
  __device__ void differentiate(Deltas deltas) {
    gemm_wait<0>(Arch{}, d_weights_);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const auto minus_delta = deltas(j) * -unit_;
      d_weights_[j] = generate(
          [&](int e) { return scores_[j][e] * fmaf(d_weights_[j][e], unit_, minus_delta[e]); });
    }
  }

  __device__ void write(const Problem& problem, const TileOrigin& origin, int rows) {
    const auto store = [&](auto& sums, float factor, const MutableTokens& to) {
      if (to.inner.data != nullptr) {
        scale(sums, factor / (1 << kBoost));
        store_rows(sums, to.at<T>(origin), to.token_stride(), rows, problem.head_dim);
      }
    };
    if constexpr (kThroughScores) {
      store(sums_, backward_.scale * pow2_inverse(unit_), backward_.results[0]);
    }
    if constexpr (kOfValues) {
      store(d_values_, 1, backward_.results[1]);
    }
  }

  const Backward& backward_;
  float unit_ = 1;                  ///< with 2^kBoost, what dS is too large by
  Accumulator scores_[kBlocks];     ///< then P
  Accumulator d_weights_[kBlocks];  ///< then dS
  Accumulator sums_[C::kHeadDim / kFrag] = {};
  Accumulator d_values_[C::kHeadDim / kFrag] = {};
};

}  // namespace longwave::video
