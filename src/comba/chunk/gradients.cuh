// The gradients of q, k, p and the gates for one chunk and value head. Its inputs are what the
// recurrences of backward_passes.cuh stored: Y, Z, the state S at the chunk's start, and the
// gradient dS' of the state at its end. F and H are the gradients of Q K^T and P K^T:
//
//     F  = scale lower(dO Y^T * E) B           H = -B strictly_lower(Z Y^T * E) B
//     dQ = scale diag(d) dO S^T + F K
//     dP = -B diag(d) Z S^T + H K
//     dK = B diag(w) Y dS'^T + F^T Q + H^T P
//     d_beta = diagonal of Z Y^T
//
// G_i occurs only as a factor exp(G_i) on q_i and p_i and exp(-G_i) on k_i. So its gradient is
// q_i . dq_i + p_i . dp_i - k_i . dk_i, and G_last also has that of the factor exp(G_last) on S'.
// G is the running sum of g, so d_g_i is the sum of these from token i to the chunk's end. The dot
// products largely cancel, and do so to fp32 precision because all use the same rounded F and H.
//
// Roles      A warpgroup for each of dQ, dK and dP, over a slice of the keys. Each loads its own
//            operands. The mainloop runs over the value columns.
// Shared     The tiles of Q, K and P, F and H, and two stages of value columns: 178 KB on Hopper
//            and 82 KB elsewhere. The epilogue stages the results in the mainloop's buffers.
// Barriers   The whole block synchronises at each stage, once F and H are stored, and once the dot
//            products are.
#pragma once

#include "comba/chunk/backward_passes.cuh"
#include "comba/chunk/l2norm.cuh"
#include "device/gemm.cuh"
#include "device/global.cuh"
#include "device/sync.cuh"

namespace longwave::comba {

enum Role : std::uint8_t { kDq, kDk, kDp, kRoles };

inline constexpr int kGradientThreads = kRoles * kWarpgroupThreads;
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

  [[nodiscard]] constexpr const Groups& chunks() const { return states.chunks; }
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
  alignas(8) float dots[kRoles][kChunk];
  alignas(16) float largest_scores[2][kWarpgroupWarps];  ///< in fp16, each warp's bound on F and H
  float d_last_gate[kWarpgroupWarps];  ///< each warp's part of the gradient of G_last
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
    const RowValues dots = dots_with_inputs();
    shared_.dots[role_][first_row_ + row_of(0)] = dots.x[0];
    shared_.dots[role_][first_row_ + row_of(2)] = dots.x[1];
    if (params_.l2norm) {
      l2norm_backward(squares, dots);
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
#pragma unroll
        for (int i = 0; i < sizeof(stage.state); i += 16 * kWarpgroupThreads) {
          const uint4 s = load_shared_128(shared_address(&stage.state) + i + 16 * thread_);
          const uint4 d = load_shared_128(shared_address(&stage.d_state) + i + 16 * thread_);
          state_dot_ += lane_dot(widen<T>({s.x, s.y, s.z, s.w}), widen<T>({d.x, d.y, d.z, d.w}));
        }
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

  /// The factor on a token's row of F or H, but for its norm.
  [[nodiscard]] __device__ float row_factor(int token) const {
    return role_ == kDp ? -split_beta<T>(shared_.gates.beta[token]).deferred : params_.scale;
  }

  /// On the warp's rows of F or H.
  [[nodiscard]] __device__ float bound_on_scores() const {
    const RowValues top = lane_magnitudes(scores_);
    const float rows = fmaxf(top.x[0] * fabsf(row_factor(first_row_ + row_of(0))),
                             top.x[1] * fabsf(row_factor(first_row_ + row_of(2))));
    const float2 beta = reinterpret_cast<const float2*>(shared_.gates.beta)[lane_index()];
    return warp_max(rows) * warp_max(fmaxf(fabsf(beta.x), fabsf(beta.y)));
  }

  /// Forms F or H, and adds F K or H K.
  __device__ __forceinline__ void add_intra_chunk_dq_dp(const RowValues& norms) {
    const bool is_dp = role_ == kDp;
    const Gates& gates = shared_.gates;
    const RowValues logs = RowValues::load((is_dp ? gates.log_seen : gates.log_decay) + first_row_);
    const Accumulator diagonal = choose(scores_, first_row_ / kFrag);
    RowValues gains;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = first_row_ + row_of(2 * row);
      gains.x[row] = row_factor(token) * norms.x[row] * scores_scale(is_dp);
      if (is_dp && first_key_ == 0 && token < tokens_.length && row_of(0) / 2 == column_of(0) / 2) {
        const float product = row_of(0) % 2 == 0 ? diagonal[6 * row] : diagonal[6 * row + 1];
        params_.d_beta.store<T>(tokens_.batch, tokens_.first + token, head_,
                                __fdividef(product, split_beta<T>(gates.beta[token]).applied));
      }
    }
    Fragment weights[kChunkFrags];
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) {
      const auto earlier = ColumnValues::load(gates.log_decay + kFrag * j);
      const Accumulator decay = generate([&](int e) { return fast_exp2(logs[e] - earlier[e]); });
      const Accumulator weight =
          scores_[j] * gains * (decay * ColumnValues::load(shared_.key_gains + kFrag * j));
      weights[j] = keep_lower(round_to<T>(weight), first_row_ - kFrag * j - (is_dp ? 1 : 0));
      store_fragment(shared_.d_scores[is_dp], first_row_, kFrag * j, weights[j]);
    }
    sync_block();
    scale(acc_, RowValues{gains.x[0] * fast_exp2(logs.x[0]), gains.x[1] * fast_exp2(logs.x[1])});
    gemm_ab<Acc::kAdd>(Arch{}, acc_, weights, shared_.keys[kDk]);
    gemm_wait<0>(Arch{}, acc_);
    if constexpr (kIsFloat16<T>) {
      scale(acc_, pow2_inverse(scores_scale(is_dp)));
    }
  }

  /// Adds F^T Q + H^T P.
  __device__ __forceinline__ void add_intra_chunk_dk() {
    const float total = shared_.gates.log_decay[kChunk - 1];
    const RowValues logs = RowValues::load(shared_.gates.log_decay + first_row_);
    const RowValues gains = RowValues::load(shared_.key_gains + first_row_);
    scale(acc_, RowValues{gains.x[0] * fast_exp2(total - logs.x[0]),
                          gains.x[1] * fast_exp2(total - logs.x[1])});
    // All four lanes of a row hold its dot product, hence the quarter.
    const RowValues dots = dots_with_inputs();
    shared_.d_last_gate[first_row_ / kFrag] =
        sum_over_lanes(state_dot_ * fast_exp2(total) + (dots.x[0] + dots.x[1]) / 4);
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

  [[nodiscard]] __device__ RowValues dots_with_inputs() const {
    RowValues dots{0, 0};
#pragma unroll
    for (int i = 0; i < kKeyFrags; ++i) {
      const Accumulator x = widen<T>(load_fragment(keys_of(role_), first_row_, kFrag * i));
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        dots.x[row_half(e)] += x[e] * acc_[i][e];
      }
    }
    return {row_sum(dots.x[0]), row_sum(dots.x[1])};
  }

  /// Projects out the component along the row. With several slices of keys the dot products are
  /// partial, and reduce.cuh does that. Also applies the reciprocal norm where the GEMMs have not.
  __device__ void l2norm_backward(const RowValues& squares, const RowValues& dots) {
    RowValues along;
    RowValues gain;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float square = squares.x[row] + kL2NormEpsilon;
      gain.x[row] = kFusesL2Norm<T> && squares.x[row] != 0 ? 1 : fast_rsqrt(square);
      along.x[row] = params_.slices > 1 ? 0
                     : kFusesL2Norm<T>  ? __fdividef(-dots.x[row], square)
                                        : -dots.x[row] * gain.x[row];
    }
#pragma unroll
    for (int i = 0; i < kKeyFrags; ++i) {
      acc_[i] =
          acc_[i] * gain + widen<T>(load_fragment(keys_of(role_), first_row_, kFrag * i)) * along;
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
    const auto& dots = shared_.dots;
    const auto d_log_decay = [&](int token) {
      const int reader = params_.before_decay ? token + 1 : token;
      return dots[kDq][token] - dots[kDk][token] + (reader < kChunk ? dots[kDp][reader] : 0);
    };
    const int token = 2 * lane_index();
    const float first = d_log_decay(token);
    float sum = first + d_log_decay(token + 1);
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const float later = __shfl_down_sync(kAllLanes, sum, distance);
      sum += lane_index() + distance < kWarpThreads ? later : 0;
    }
    for (const float part : shared_.d_last_gate) {
      sum += part;
    }
    for (int i = 0; i < 2 && token + i < tokens_.length; ++i) {
      params_.d_g.store<T>(tokens_.batch, tokens_.first + token + i,
                           head_ * params_.slices + first_key_ / Keys, i == 0 ? sum : sum - first);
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
  const Group chunk = params.chunks()[index];
  const Span span = params.chunks().sequences[chunk.sequence];
  if (chunk.index >= ceil_div(span.length, kChunk)) {
    return;
  }
  const int offset = chunk.index * kChunk;
  const Span tokens{span.batch, span.first + offset, min(span.length - offset, kChunk)};
  if (const int role = warp_index() / kWarpgroupWarps; role == kDk) {
    ChunkGradient<Arch, T, Keys, true>(params, role, index, tokens).run();
  } else {
    ChunkGradient<Arch, T, Keys, false>(params, role, index, tokens).run();
  }
}

}  // namespace longwave::comba
