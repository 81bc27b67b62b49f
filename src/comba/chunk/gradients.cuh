// The general gradient kernel: a block takes one chunk, value head and slice of the keys. It serves
// every GPU, dtype and size; sm90/gradients.cuh is faster where it applies. The equations are in
// gradient_tiles.cuh.
//
// Roles      A warpgroup for each of dQ, dK and dP, over a slice of the keys. Each loads its own
//            operands. The mainloop runs over the value columns.
// Shared     The tiles of Q, K and P, F and H, and two stages of value columns: 181 KB on Hopper
//            and 85 KB elsewhere. The epilogue stages the results in the mainloop's buffers.
// Barriers   The whole block synchronises at each stage, once F and H are stored, and once the sums
//            for the gates are.
#pragma once

#include "comba/chunk/gradient_tiles.cuh"
#include "device/gemm.cuh"
#include "device/sync.cuh"

namespace longwave::comba {

template <class Arch>
inline constexpr int kWidestKeySlice = kIsSm90<Arch> ? 128 : 64;

struct GradientParams {
  Strided keys[kRoles];           ///< as the recurrences read them
  Strided raw_keys[kRoles];       ///< before any l2norm
  Strided values[kRoles];         ///< dO, Y and applied * Z
  MutableStrided d_keys[kRoles];  ///< by value head
  FloatTensor g, beta;
  MutableFloatTensor d_g;  ///< by value head and slice
  MutableFloatTensor d_beta;
  ChunkStates states, d_states;
  int heads;
  int heads_per_key;
  int key_dim;
  int value_dim;
  int slices;
  float scale;
  bool has_p;
  bool before_decay;
  bool l2norm;

  [[nodiscard]] constexpr const Groups& chunks() const { return states.groups; }
};

template <class Arch, class T, int Keys>
struct GradientShared {
  static constexpr int kColumns = kIsSm90<Arch> ? 64 : 32;

  struct Stage {
    Tile<T, kColumns, Keys> state, d_state;
    Tile<T, kChunk, kColumns> values[kRoles];
  };

  Tile<T, kChunk, Keys> keys[kRoles];
  Tile<T, kChunk, kChunk> d_scores[2];  ///< F and H
  union {
    Stage stages[2];
    Tile<T, kFrag, Keys> results[kRoles][kWarpgroupWarps];
  };
  Gates gates;
  alignas(16) float key_gains[kChunk];  ///< beta times the key's reciprocal norm
  float squared_norms[kRoles][kChunk];
  alignas(16) float largest_scores[2][kWarpgroupWarps];  ///< in fp16, each warp's bound on F and H
  GateSums sums;
};

/// One warpgroup's work. Those of dQ and dP share their code.
template <class Arch, class T, int Keys, bool IsDk>
class ChunkGradient {
 public:
  __device__ ChunkGradient(const GradientParams& params, int role, int index, const Span& tokens)
      : params_(params), role_(IsDk ? kDk : role), chunk_(index), tokens_(tokens) {}

  __device__ __forceinline__ void run() {
    start_loads();
    mainloop();
    const RowValues squares = RowValues::load(shared_.squared_norms[role_] + first_row_);

    if constexpr (IsDk) {
      add_intra_chunk_dk();
    } else {
      add_intra_chunk_dq_dp({fused_norm(squares.x[0]), fused_norm(squares.x[1])});
    }
    if (params_.l2norm) {
      // With several slices of the keys, reduce.cuh projects.
      l2norm_backward(acc_, keys_of(role_), first_row_, squares, params_.slices == 1);
    }
    epilogue();
  }

 private:
  using Shared = GradientShared<Arch, T, Keys>;
  static constexpr int kColumns = Shared::kColumns;
  static constexpr int kKeyFrags = Keys / kFrag;

  __device__ static void sync_block() {
    UnalignedNamedBarrier{0, kGradientThreads}.arrive_and_wait();
  }

  __device__ static float fused_norm(float square) {
    return kFusesL2Norm<T> ? reciprocal_norm(square) : 1;
  }

  /// F and H have the size of dO times V, which fp16 need not hold. There each is scaled by a power
  /// of two, the same for all its rows, as dK takes the transpose.
  [[nodiscard]] __device__ float scores_scale(bool of_h) const {
    if constexpr (kIsFloat16<T>) {
      const float4 top = *reinterpret_cast<const float4*>(shared_.largest_scores[of_h]);
      return pow2_scale<10>(fmaxf(fmaxf(fmaxf(top.x, top.y), fmaxf(top.z, top.w)), 0x1p-60F));
    } else {
      return 1;
    }
  }

  __device__ const auto& keys_of(int role) const {
    return shared_.keys[role == kDp && !params_.has_p ? kDk : role];
  }

  __device__ void load_stage(int column) {
    if (column >= params_.value_dim) {
      return;
    }
    auto& stage = shared_.stages[column / kColumns % 2];
    const Strided& values = params_.values[role_];
    cp_async<kWarpgroupThreads>(
        stage.values[role_], values.at<T>(tokens_.batch, tokens_.first, head_) + column,
        values.strides[1], tokens_.length, params_.value_dim - column, thread_);
    if constexpr (IsDk) {
      params_.d_states.load(stage.d_state, chunk_, head_, column, first_key_, thread_);
    } else if (role_ == kDq) {
      params_.states.load(stage.state, chunk_, head_, column, first_key_, thread_);
    }
  }

  __device__ void start_loads() {
    const Strided& keys = params_.keys[role_];
    const T* first_row = keys.at<T>(tokens_.batch, tokens_.first, head_ / params_.heads_per_key);
#pragma unroll 1
    for (int column = 0; column < 2 * kColumns; column += kColumns) {
      load_stage(column);
      if (column > 0 && (role_ != kDp || params_.has_p)) {
        cp_async<kWarpgroupThreads>(shared_.keys[role_], first_row + first_key_, keys.strides[1],
                                    tokens_.length, params_.key_dim - first_key_, thread_);
      }
      cp_async_commit();
    }
    if (role_ == kDp && first_row_ == 0) {
      LaneGates gates;
      gates.load<T>(params_.g, params_.beta, tokens_, head_);
      gates.store(shared_.gates, params_.before_decay);
    }
    // Norms take whole rows, not only this block's slice. Two threads share a token.
    const Strided& raw = kFusesL2Norm<T> ? keys : params_.raw_keys[role_];
    const T* raw_row = raw.at<T>(tokens_.batch, tokens_.first, head_ / params_.heads_per_key);
    float square = 0;
    if (const int token = thread_ / 2; params_.l2norm && token < tokens_.length) {
#pragma unroll 4
      for (int key = thread_ % 2 * 8; key < params_.key_dim; key += 16) {
        const Accumulator x =
            load_vec8(raw_row + token * raw.strides[1] + key, params_.key_dim - key);
        square += lane_dot(x, x);
      }
    }
    shared_.squared_norms[role_][thread_ / 2] = sum_over_lanes<2>(square);
  }

  /// Sums over the value columns: the GEMM with S or dS', dO Y^T or Z Y^T, and S . dS'.
  __device__ __forceinline__ void mainloop() {
#pragma unroll 1
    for (int column = 0; column < params_.value_dim; column += kColumns) {
      const auto& stage = shared_.stages[column / kColumns % 2];
      cp_async_wait<1>();
      fence_proxy_async(Arch{});
      sync_block();
      Fragment a[kColumns / kFrag];
      load_fragments(a, stage.values[role_], first_row_);
      gemm_ab<Acc::kAdd>(Arch{}, acc_, a, IsDk ? stage.d_state : stage.state);
      if constexpr (IsDk) {
        state_dot_ += warp_dot<T>(stage.state, stage.d_state);
        gemm_wait<0>(Arch{}, acc_);
      } else {
        gemm_abt<Acc::kAdd>(Arch{}, scores_, a, stage.values[kDk]);
        gemm_wait<0>(Arch{}, acc_, scores_);
      }
      if (column + 2 * kColumns < params_.value_dim) {
        sync_block();
        load_stage(column + 2 * kColumns);
      }
      cp_async_commit();
    }
    if (IsDk && thread_ < kChunk) {
      shared_.key_gains[thread_] =
          shared_.gates.beta[thread_] * fused_norm(shared_.squared_norms[kDk][thread_]);
    }
    if constexpr (kIsFloat16<T> && !IsDk) {
      shared_.largest_scores[role_ == kDp][first_row_ / kFrag] = bound_on_scores();
    }
    cp_async_wait<0>();
    fence_proxy_async(Arch{});
    sync_block();
  }

  /// On the warp's rows of F or H.
  [[nodiscard]] __device__ float bound_on_scores() const {
    const ScoreRows<T> rows(shared_.gates, first_row_, role_ == kDp, params_.scale, {1, 1});
    const RowValues top = lane_magnitudes(scores_);
    const float2 beta = reinterpret_cast<const float2*>(shared_.gates.beta)[lane_index()];
    return warp_max(fmaxf(top.x[0] * fabsf(rows.gains.x[0]), top.x[1] * fabsf(rows.gains.x[1]))) *
           warp_max(fmaxf(fabsf(beta.x), fabsf(beta.y)));
  }

  /// Forms F or H, and adds F K or H K.
  __device__ __forceinline__ void add_intra_chunk_dq_dp(const RowValues& norms) {
    const bool is_dp = role_ == kDp;
    const ScoreRows<T> rows(shared_.gates, first_row_, is_dp, params_.scale, norms);
    scale(acc_, rows.state_factors());
    const RowValues dots = lane_dots(acc_, keys_of(role_), first_row_);
    Accumulator products[kChunkFrags];
    gemm_abt<Acc::kZeroInit>(Arch{}, products, keys_of(role_), shared_.keys[kDk]);
    gemm_wait<0>(Arch{}, products);
    Fragment weights[kChunkFrags];
    rows.form(weights, scores_, products, shared_.gates, shared_.key_gains, params_.before_decay,
              scores_scale(is_dp), dots, shared_.sums);
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) {
      store_fragment(shared_.d_scores[is_dp], first_row_, kFrag * j, weights[j]);
    }
    sync_block();
    if constexpr (kIsFloat16<T>) {
      scale(acc_, scores_scale(is_dp));
    }
    gemm_ab<Acc::kAdd>(Arch{}, acc_, weights, shared_.keys[kDk]);
    gemm_wait<0>(Arch{}, acc_);
    if constexpr (kIsFloat16<T>) {
      scale(acc_, pow2_inverse(scores_scale(is_dp)));
    }
  }

  /// Adds F^T Q + H^T P.
  __device__ __forceinline__ void add_intra_chunk_dk() {
    const Gates& gates = shared_.gates;
    scale(acc_, write_factors(gates, RowValues::load(shared_.key_gains + first_row_), first_row_));
    shared_.sums.store_rows(kDk, first_row_, lane_dots(acc_, keys_of(kDk), first_row_));
    shared_.sums.states[first_row_ / kFrag] = state_dot_ * fast_exp2(gates.log_decay[kChunk - 1]);
    sync_block();
    Fragment weights[2][kChunkFrags];
#pragma unroll
    for (int i = 0; i < 2 * kChunkFrags; ++i) {
      weights[i / kChunkFrags][i % kChunkFrags] =
          load_transposed(shared_.d_scores[i / kChunkFrags], i % kChunkFrags * kFrag, first_row_);
    }
    if constexpr (kIsFloat16<T>) {
      scale(acc_, scores_scale(false));
    }
    gemm_ab<Acc::kAdd>(Arch{}, acc_, weights[0], shared_.keys[kDq]);
    if constexpr (kIsFloat16<T>) {
      gemm_wait<0>(Arch{}, acc_);
      scale(acc_, scores_scale(true) * pow2_inverse(scores_scale(false)));
    }
    gemm_ab<Acc::kAdd>(Arch{}, acc_, weights[1], keys_of(kDp));
    gemm_wait<0>(Arch{}, acc_);
    if constexpr (kIsFloat16<T>) {
      scale(acc_, pow2_inverse(scores_scale(true)));
    }
  }

  __device__ void epilogue() {
    // Without p, its gradient joins that of k.
    auto& d_p = shared_.results[kDp][first_row_ / kFrag];
    const bool adds_to_dk = role_ == kDp && !params_.has_p;
#pragma unroll
    for (int i = 0; i < kKeyFrags; ++i) {
      if (adds_to_dk) {
        store_fragment(d_p, 0, kFrag * i, round_to<T>(acc_[i]));
      }
    }
    sync_block();
    if (IsDk && !params_.has_p) {
#pragma unroll
      for (int i = 0; i < kKeyFrags; ++i) {
        acc_[i] = acc_[i] + widen<T>(load_fragment(d_p, 0, kFrag * i));
      }
    }
    if (!adds_to_dk) {
      const MutableStrided& result = params_.d_keys[role_];
      store_rows(acc_, shared_.results[role_][first_row_ / kFrag],
                 result.at<T>(tokens_.batch, tokens_.first + first_row_, head_) + first_key_,
                 result.strides[1], tokens_.length - first_row_,
                 min(params_.key_dim - first_key_, Keys));
    }
    if (role_ == kDp && first_row_ == 0) {
      store_gate_gradients();
    }
  }

  /// One warp's work, two tokens a lane.
  __device__ void store_gate_gradients() const {
    const float2 d_g = shared_.sums.d_g(params_.before_decay);
    for (int i = 0, token = 2 * lane_index(); i < 2 && token < tokens_.length; ++i, ++token) {
      params_.d_g.store<T>(tokens_.batch, tokens_.first + token,
                           head_ * params_.slices + first_key_ / Keys, i == 0 ? d_g.x : d_g.y);
      if (first_key_ == 0) {
        const float applied = split_beta<T>(shared_.gates.beta[token]).applied;
        params_.d_beta.store<T>(tokens_.batch, tokens_.first + token, head_,
                                __fdividef(shared_.sums.d_beta[token], applied));
      }
    }
  }

  const GradientParams& params_;
  int role_;
  int chunk_;  ///< its number among all chunks
  Span tokens_;
  Shared& shared_ = shared_memory<Shared>();
  int head_ = static_cast<int>(blockIdx.x / params_.slices % params_.heads);
  int first_key_ = static_cast<int>(blockIdx.x % params_.slices) * Keys;
  int thread_ = static_cast<int>(threadIdx.x % kWarpgroupThreads);
  int first_row_ = warp_index() % kWarpgroupWarps * kFrag;
  Accumulator acc_[kKeyFrags] = {};
  Accumulator scores_[kChunkFrags] = {};
  float state_dot_ = 0;
};

/// The grid is (chunks, value heads, slices of the keys), flat.
template <class Arch, class T, int Keys>
__global__ void __launch_bounds__(kGradientThreads, 1)
    chunk_gradients(const __grid_constant__ GradientParams params) {
  static_assert(sizeof(GradientShared<Arch, T, Keys>) <= Arch::kSharedLimit);
  const int index = static_cast<int>(blockIdx.x / params.slices / params.heads);
  const Span tokens = tokens_of(params.chunks().sequences, params.chunks()[index]);
  if (tokens.length <= 0) {
    return;
  }
  if (const int role = warp_index() / kWarpgroupWarps; role == kDk) {
    ChunkGradient<Arch, T, Keys, true>(params, role, index, tokens).run();
  } else {
    ChunkGradient<Arch, T, Keys, false>(params, role, index, tokens).run();
  }
}

}  // namespace longwave::comba
