// The maths of one chunk's gradients, which both gradient kernels share. Their inputs are what the
// recurrences of backward_passes.cuh stored: Y, Z, the state S at the chunk's start, and the
// gradient dS' of the state at its end. F and H are the gradients of Q K^T and P K^T:
//
//     F  = scale lower(dO Y^T * E) B           H = -B strictly_lower(Z Y^T * E) B
//     dQ = scale diag(d) dO S^T + F K
//     dP = -B diag(d) Z S^T + H K
//     dK = B diag(w) Y dS'^T + F^T Q + H^T P
//     d_beta = diagonal of Z Y^T
//
// exp(g_i) is a factor of whatever is written before token i and read from there on. So d_g_i is
// the sum of four kinds of terms, each of which has that factor:
//
//     token s to token t, s < i <= t      element (t, s) of F * Q K^T and of H * P K^T
//     S to token t, i <= t                q_t and p_t times the first terms of their gradients
//     token s to S', s < i                k_s times the first term of its gradient
//     S to S'                             d_last S . dS'
//
// With `before_decay`, p_t reads at t - 1. Terms without a decay, such as the diagonal of F, never
// enter a sum: where the gates are strong, their rounding errors would be all that is left.
#pragma once

#include "comba/chunk/backward_passes.cuh"
#include "comba/chunk/l2norm.cuh"
#include "device/global.cuh"

namespace longwave::comba {

/// A gradient kernel has a warpgroup for each.
enum Role : std::uint8_t { kDq, kDk, kDp, kRoles };

inline constexpr int kGradientThreads = kRoles * kWarpgroupThreads;

/// What the warpgroups leave for the warp that finishes the gates' gradients.
struct alignas(16) GateSums {
  float rows[kRoles][kChunk];  ///< of the terms that a token reads, or for dK, writes to S'
  float columns[2][kWarpgroupWarps][kChunk];  ///< each warp's, of F * Q K^T and H * P K^T
  float states[kWarpgroupWarps];              ///< each warp's part of d_last S . dS'
  float d_beta[kChunk];                       ///< times the applied part of beta

  __device__ void store_rows(int role, int first_row, const RowValues& lane_sums) {
    rows[role][first_row + row_of(0)] = row_sum(lane_sums.x[0]);
    rows[role][first_row + row_of(2)] = row_sum(lane_sums.x[1]);
  }

  /// One warp's work: those of tokens 2 lane and 2 lane + 1.
  [[nodiscard]] __device__ float2 d_g(bool before_decay) const {
    const int token = 2 * lane_index();
    // Less the columns, the rows from token i on hold only what was written before i.
    float net[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int reader = token + i + (before_decay ? 1 : 0);
      net[i] = rows[kDq][token + i] + (reader < kChunk ? rows[kDp][reader] : 0);
#pragma unroll
      for (int part = 0; part < 2 * kWarpgroupWarps; ++part) {
        net[i] -= columns[part / kWarpgroupWarps][part % kWarpgroupWarps][token + i];
      }
    }
    // Exclusive scans over the lanes. An inclusive one, less the lane's own, would cancel.
    float later = __shfl_down_sync(kAllLanes, net[0] + net[1], 1);
    float earlier = __shfl_up_sync(kAllLanes, rows[kDk][token] + rows[kDk][token + 1], 1);
    later = lane_index() + 1 < kWarpThreads ? later : 0;
    earlier = lane_index() > 0 ? earlier : 0;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const float down = __shfl_down_sync(kAllLanes, later, distance);
      const float up = __shfl_up_sync(kAllLanes, earlier, distance);
      later += lane_index() + distance < kWarpThreads ? down : 0;
      earlier += lane_index() >= distance ? up : 0;
    }
    earlier += (states[0] + states[1]) + (states[2] + states[3]);
    later += net[1];
    return {later + net[0] + earlier, later + rows[kDk][token] + earlier};
  }
};

/// The lane's part of the dot products of the warp's rows with those of a tile.
template <class T, int Keys>
__device__ RowValues lane_dots(const Accumulator (&acc)[Keys / kFrag],
                               const Tile<T, kChunk, Keys>& tile, int first_row) {
  RowValues dots{0, 0};
#pragma unroll
  for (int i = 0; i < Keys / kFrag; ++i) {
    const Accumulator x = widen<T>(load_fragment(tile, first_row, kFrag * i));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      dots.x[row_half(e)] += x[e] * acc[i][e];
    }
  }
  return dots;
}

/// A warp's part of the sum of the elementwise product of two matrices of one layout. It is the
/// trace of an MMA, whichever elements its operands are given, as long as both get the same.
template <class T, class Matrix>
__device__ float warp_dot(const Matrix& a, const Matrix& b) {
  const unsigned first = threadIdx.x % kWarpgroupThreads * sizeof(uint4);
  Accumulator product{};
#pragma unroll 4
  for (unsigned i = 0; i < sizeof(Matrix); i += kWarpgroupThreads * sizeof(uint4)) {
    const uint4 x = load_shared_128(shared_address(&a) + first + i);
    const uint4 y = load_shared_128(shared_address(&b) + first + i);
    mma<T>(product, Fragment{x.x, x.z, x.y, x.w}, FragmentB{y.x, y.y, y.z, y.w});
  }
  const float own = row_of(0) % 2 == 0 ? product[0] + product[6] : product[1] + product[7];
  return sum_over_lanes(row_of(0) / 2 == column_of(0) / 2 ? own : 0);
}

/// Stores the sums of a fragment's columns. Each round halves what a lane carries.
__device__ inline void store_column_sums(const Accumulator& frag, float* to) {
  const bool right = (lane_index() & 16) != 0;
  const bool odd = (lane_index() & 8) != 0;
  const auto trade = [](float first, float second, bool keeps_second, int distance) {
    return (keeps_second ? second : first) +
           __shfl_xor_sync(kAllLanes, keeps_second ? first : second, distance);
  };
  const float even_sum = trade(frag[0] + frag[2], frag[4] + frag[6], right, 16);
  const float odd_sum = trade(frag[1] + frag[3], frag[5] + frag[7], right, 16);
  const float sum = trade(even_sum, odd_sum, odd, 8);
  to[column_of(0) + (right ? 8 : 0) + (odd ? 1 : 0)] = sum + __shfl_xor_sync(kAllLanes, sum, 4);
}

/// A warp's 16 rows of F, or of H.
template <class T>
struct ScoreRows {
  int first_row;
  bool is_dp;
  RowValues logs;   ///< of the decay that the token sees
  RowValues gains;  ///< scale or -beta, as far as Z lacks it, times the reciprocal norm

  __device__ ScoreRows(const Gates& gates, int first, bool of_dp, float scale,
                       const RowValues& norms)
      : first_row(first),
        is_dp(of_dp),
        logs(RowValues::load((of_dp ? gates.log_seen : gates.log_decay) + first)) {
    const RowValues beta = RowValues::load(gates.beta + first);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      gains.x[row] = (is_dp ? -split_beta<T>(beta.x[row]).deferred : scale) * norms.x[row];
    }
  }

  /// On the rows of dO S^T or Z S^T.
  [[nodiscard]] __device__ RowValues state_factors() const {
    return {gains.x[0] * fast_exp2(logs.x[0]), gains.x[1] * fast_exp2(logs.x[1])};
  }

  /// From `scores`, which are dO Y^T or Z Y^T, and `products`, which are Q K^T or P K^T. The
  /// weights are multiplied by `range`. `key_gains` are beta times the keys' reciprocal norms, and
  /// `dots` the lane's part of the terms from S.
  __device__ __forceinline__ void form(Fragment (&weights)[kChunkFrags],
                                       const Accumulator (&scores)[kChunkFrags],
                                       const Accumulator (&products)[kChunkFrags],
                                       const Gates& gates, const float* key_gains,
                                       bool before_decay, float range, RowValues dots,
                                       GateSums& sums) const {
    // Opaque, or the compiler would keep all the masks in registers through a persistent loop.
    int reach = first_row - (is_dp ? 1 : 0);
    asm volatile("" : "+r"(reach));
    const int last_with_decay = reach - (is_dp && !before_decay ? 0 : 1);
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) {
      const auto earlier = ColumnValues::load(gates.log_decay + kFrag * j);
      const Accumulator decay = generate([&](int e) { return fast_exp2(logs[e] - earlier[e]); });
      const Accumulator weight =
          scores[j] * gains * (decay * ColumnValues::load(key_gains + kFrag * j));
      weights[j] =
          keep_lower(round_to<T>(kIsFloat16<T> ? weight * range : weight), reach - kFrag * j);
      const Accumulator terms = generate([&](int e) {
        const bool has_decay = kFrag * j + column_of(e) - row_of(e) <= last_with_decay;
        return has_decay ? weight[e] * products[j][e] : 0;
      });
      dots.x[0] += (terms[0] + terms[1]) + (terms[4] + terms[5]);
      dots.x[1] += (terms[2] + terms[3]) + (terms[6] + terms[7]);
      store_column_sums(terms, sums.columns[is_dp][first_row / kFrag] + kFrag * j);
      if (is_dp && first_row == kFrag * j && row_of(0) / 2 == column_of(0) / 2) {
        const bool is_even = row_of(0) % 2 == 0;
        sums.d_beta[first_row + row_of(0)] = is_even ? scores[j][0] : scores[j][1];
        sums.d_beta[first_row + row_of(2)] = is_even ? scores[j][6] : scores[j][7];
      }
    }
    sums.store_rows(is_dp ? kDp : kDq, first_row, dots);
  }
};

/// On the rows of Y dS'^T.
__device__ inline RowValues write_factors(const Gates& gates, const RowValues& key_gains,
                                          int first_row) {
  const float total = gates.log_decay[kChunk - 1];
  const RowValues logs = RowValues::load(gates.log_decay + first_row);
  return {key_gains.x[0] * fast_exp2(total - logs.x[0]),
          key_gains.x[1] * fast_exp2(total - logs.x[1])};
}

/// The chain rule of l2norm for the warp's rows of `keys`, whose squared lengths before it are
/// `squares`. It applies the reciprocal norm where the GEMMs have not, and with `projects` removes
/// the component along the row, which takes the whole row.
template <class T, int Keys>
__device__ void l2norm_backward(Accumulator (&acc)[Keys / kFrag], const Tile<T, kChunk, Keys>& keys,
                                int first_row, const RowValues& squares, bool projects) {
  const RowValues dots = lane_dots(acc, keys, first_row);
  RowValues along;
  RowValues gain;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float square = squares.x[row] + kL2NormEpsilon;
    const float dot = row_sum(dots.x[row]);
    gain.x[row] = kFusesL2Norm<T> && squares.x[row] != 0 ? 1 : fast_rsqrt(square);
    along.x[row] = !projects ? 0 : kFusesL2Norm<T> ? __fdividef(-dot, square) : -dot * gain.x[row];
  }
#pragma unroll
  for (int i = 0; i < Keys / kFrag; ++i) {
    acc[i] = acc[i] * gain + widen<T>(load_fragment(keys, first_row, kFrag * i)) * along;
  }
}

/// Finishes a token's row of d_v, in the rare case that the reverse pass has not.
template <class T>
__device__ void apply_deferred_beta(T* d_v, int value_dim, float beta) {
  if (const float deferred = split_beta<T>(beta).deferred; deferred != 1) {
#pragma unroll 1
    for (int column = 0; column < value_dim; column += 8) {
      const int count = value_dim - column;
      store_vec8(d_v + column, count, load_vec8(d_v + column, count) * deferred);
    }
  }
}

/// The tokens of a chunk. A varlen batch numbers some that have none.
constexpr Span tokens_of(const Sequences& sequences, const Group& chunk) {
  const Span span = sequences[chunk.sequence];
  const int offset = std::min(chunk.index, ceil_div(span.length, kChunk)) * kChunk;
  return {span.batch, span.first + offset, std::min(span.length - offset, int{kChunk})};
}

}  // namespace longwave::comba
