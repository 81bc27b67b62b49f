// The backward pass of video attention. With P = exp(scale Q K^T + bias - lse):
//
//     dS = P * (dO V^T - delta)        delta = rowsum(dO * O) - d_lse
//     dQ = scale dS K                  dK = scale dS^T Q                  dV = P^T dO
//
// A dQ block keeps rows of (Q, dO) resident and streams (K, V) through its mainloop. A dK/dV block
// keeps rows of (K, V), streams (Q, dO), and works on the transposes of P and dS. Either way each
// gradient is summed in a fixed order, without atomics.
#pragma once

#include "device/gemm.cuh"
#include "video/attention/work.cuh"

namespace longwave::video {

/// The gradients that a kernel computes.
enum class Grad : std::uint8_t { kDQ, kDK, kDV, kDKDV };

/// What the backward preprocess computes for each query.
struct RowStats {
  float lse;  ///< in base 2; infinite for padding, and NaN for a bad request
  float delta;
};

inline constexpr int kStatsPadding = 128;

struct Backward {
  RowStats* stats;           ///< (B, NH, padded_queries)
  MutableTokens results[2];  ///< dQ; or dK and dV, of which one may be null
  int padded_queries;
  int table_width;
  int slots;  ///< per pool; 0 for the gradients of the new chunk
  bool one_pool;
  float scale;

  [[nodiscard]] __device__ RowStats* stats_of(const Problem& problem, const TileOrigin& at) const {
    return stats + (std::int64_t{at.batch} * problem.heads + at.head) * padded_queries + at.token;
  }
};

/// The work of a dK/dV block: its key tile, and the query tiles that attended to it. For the new
/// chunk these are the request's queries. For a slot they are a request's queries once for each
/// entry of its frame table that names the slot.
class KeyWork {
 public:
  bool cached;
  int keys;  ///< from the origin to the end of the frame or chunk
  TileOrigin origin;

  __device__ KeyWork(const Problem& problem, const Backward& backward, int block_keys)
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

  /// The number of mainloop iterations. Call it before the first `next`.
  [[nodiscard]] __device__ int count_tiles(int tile_queries) const {
    int readers = cached ? 0 : 1;
    for (KeyWork copy = *this; cached && copy.find_reader();) {
      ++readers;
    }
    return readers * ceil_div(problem_.queries, tile_queries);
  }

  /// The next query tile, and the bias that the forward pass gave these keys for it.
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
    for (const int end = backward_.one_pool ? problem_.schedule.batch : origin.outer + 1;
         request_ < end; ++request_, frame_ = -1) {
      // A bad request's whole table counts, so that every slot it names gets NaN gradients.
      const int frames = problem_.schedule.frames[request_];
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

/// The accumulators, mainloop arithmetic and epilogue of a warpgroup's 64 resident rows. `Traits`
/// has Arch, the element type T, kGrad, kHeadDim, and kStreamed, the rows of a streamed tile.
template <class Traits>
class Gradients {
 public:
  using Arch = typename Traits::Arch;
  using T = typename Traits::T;
  using ResidentTile = Tile<T, kWarpgroupRows, Traits::kHeadDim>;
  using StreamedTile = Tile<T, Traits::kStreamed, Traits::kHeadDim>;
  static constexpr bool kNeedsDS = Traits::kGrad != Grad::kDV;
  static constexpr bool kNeedsDV = Traits::kGrad == Grad::kDV || Traits::kGrad == Grad::kDKDV;

  __device__ explicit Gradients(const Backward& backward) : backward_(backward) {}

  /// These two issue the GEMMs S = Q K^T and dP = dO V^T, or their transposes, in this order.
  __device__ void issue_qk(const ResidentTile& resident, const StreamedTile& streamed) {
    gemm_abt<Acc::kZeroInit>(Arch{}, scores_, resident, streamed);
  }
  __device__ void issue_dov(const ResidentTile& resident, const StreamedTile& streamed) {
    if constexpr (kNeedsDS) {
      gemm_abt<Acc::kZeroInit>(Arch{}, d_probs_, resident, streamed);
    }
  }

  /// For dQ: turns S into P and dP into dS. Waits for both GEMMs, so V may be released on return.
  __device__ void softmax_grad(const RowStats (&rows)[2], const KeyTileInfo& tile) {
    const RowValues offset{tile.bias - rows[0].lse + kLog2ProbScale,
                           tile.bias - rows[1].lse + kLog2ProbScale};
    exponentiate([&](int /*frag*/) { return offset; });
    if (tile.keys < Traits::kStreamed) {
      mask_columns(scores_, tile.keys, 0);
    }
    differentiate([&](int /*frag*/) { return RowValues{rows[0].delta, rows[1].delta}; });
  }

  /// For dK and dV: the same on the transposes, where each column is a query.
  __device__ void softmax_grad_transposed(const RowStats* columns, float bias) {
    const auto load = [&](int frag, auto pick) {
      const auto* pairs = reinterpret_cast<const float4*>(columns + kFrag * frag + column_of(0));
      const float4 left = pairs[0];
      const float4 right = pairs[4];
      return ColumnValues{pick(left.x, left.y), pick(left.z, left.w), pick(right.x, right.y),
                          pick(right.z, right.w)};
    };
    exponentiate([&](int frag) {
      return load(frag, [&](float lse, float) { return bias - lse + kLog2ProbScale; });
    });
    if constexpr (kNeedsDS) {
      differentiate([&](int frag) { return load(frag, [](float, float delta) { return delta; }); });
    }
  }

  /// dQ += dS K; or dK += dS^T Q and dV += P^T dO. `first` and `second` are the streamed tiles of
  /// `issue_qk` and `issue_dov`. Waits for the GEMMs, so both may be released on return.
  __device__ void accumulate(const StreamedTile& first, const StreamedTile& second) {
    Fragment probs[kFrags];
    Fragment d_scores[kFrags];
    if constexpr (kNeedsDV) {
      round_to<T>(probs, scores_);
    }
    if constexpr (kNeedsDS) {
      round_to<T>(d_scores, d_probs_);
      gemm_ab<Acc::kAdd>(Arch{}, acc_dq_or_dk_, d_scores, first);
    }
    if constexpr (kNeedsDV) {
      gemm_ab<Acc::kAdd>(Arch{}, acc_dv_, probs, second);
      gemm_wait<0>(Arch{}, acc_dv_);
    }
    if constexpr (kNeedsDS) {
      gemm_wait<0>(Arch{}, acc_dq_or_dk_);
    }
  }

  /// For dQ. With equal references, the stream-K merge is a plain sum of the partial results.
  template <int Warps>
  __device__ void epilogue(const Problem& problem, const QueryWork& work, int warp) {
    undo_ds_scale();
    OnlineSoftmax no_rescaling;
    no_rescaling.reference = {0, 0};
    if (work.stream_k_fixup<Warps>(problem, warp, acc_dq_or_dk_, no_rescaling)) {
      store_results(problem, work.queries(kFrag * warp),
                    problem.queries - work.first_query - kFrag * warp);
    }
  }

  __device__ void epilogue(const Problem& problem, const KeyWork& work, int warp) {
    undo_ds_scale();
    TileOrigin origin = work.origin;
    origin.token += kFrag * warp;
    store_results(problem, origin, work.keys - kFrag * warp);
  }

 private:
  static constexpr int kFrags = Traits::kStreamed / kFrag;
  /// P is scaled by 2^kLog2ProbScale, so that it stays a normal fp16 number over many keys.
  static constexpr int kLog2ProbScale = kIsFloat16<T> ? 8 : 0;

  template <class Offsets>
  __device__ void exponentiate(Offsets offsets) {
    const float scale = backward_.scale * std::numbers::log2e_v<float>;
    gemm_wait<kNeedsDS ? 1 : 0>(Arch{}, scores_);
#pragma unroll
    for (int j = 0; j < kFrags; ++j) {
      const auto offset = offsets(j);
      scores_[j] =
          generate([&](int e) { return fast_exp2(fmaf(scores_[j][e], scale, offset[e])); });
    }
  }

  template <class Deltas>
  __device__ void differentiate(Deltas deltas) {
    gemm_wait<0>(Arch{}, d_probs_);
#pragma unroll
    for (int j = 0; j < kFrags; ++j) {
      const auto delta = deltas(j);
      d_probs_[j] = generate([&](int e) { return scores_[j][e] * (d_probs_[j][e] - delta[e]); });
    }
    if constexpr (kIsFloat16<T>) {
      scale_to_fp16_range();
    }
  }

  /// dS has the size of dO times V, which fp16 need not hold, so each row has a scale of its own.
  /// As in the online softmax, it only falls, and the accumulator is rescaled when it does.
  __device__ void scale_to_fp16_range() {
    const RowValues top = lane_magnitudes(d_probs_);
    if (__any_sync(kAllLanes,
                   fmaxf(top.x[0] * ds_scale_.x[0], top.x[1] * ds_scale_.x[1]) > 0x1p15F)) {
      RowValues change;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float lower = fminf(ds_scale_.x[row], pow2_scale<10>(row_max(top.x[row])));
        change.x[row] = lower * pow2_inverse(ds_scale_.x[row]);
        ds_scale_.x[row] = lower;
      }
      scale(acc_dq_or_dk_, change);
    }
    scale(d_probs_, ds_scale_);
  }

  __device__ void undo_ds_scale() {
    if constexpr (kIsFloat16<T> && kNeedsDS) {
      scale(acc_dq_or_dk_, RowValues{pow2_inverse(ds_scale_.x[0]), pow2_inverse(ds_scale_.x[1])});
    }
  }

  __device__ void store_results(const Problem& problem, const TileOrigin& origin, int rows) {
    const auto store = [&](auto& acc, float factor, const MutableTokens& to) {
      if (to.inner.data != nullptr) {
        scale(acc, factor / (1 << kLog2ProbScale));
        store_rows(acc, to.at<T>(origin), to.token_stride(), rows, problem.head_dim);
      }
    };
    if constexpr (kNeedsDS) {
      store(acc_dq_or_dk_, backward_.scale, backward_.results[0]);
    }
    if constexpr (kNeedsDV) {
      store(acc_dv_, 1, backward_.results[1]);
    }
  }

  const Backward& backward_;
  RowValues ds_scale_{0x1p60F, 0x1p60F};  ///< of fp16 dS, beside the scale of P
  Accumulator scores_[kFrags];            ///< S, then P
  Accumulator d_probs_[kFrags];           ///< dP, then dS
  Accumulator acc_dq_or_dk_[Traits::kHeadDim / kFrag] = {};
  Accumulator acc_dv_[Traits::kHeadDim / kFrag] = {};
};

}  // namespace longwave::video
