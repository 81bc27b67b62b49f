// Online softmax over a warp's 16 rows, in base 2.
#pragma once

#include <cfloat>

#include "device/fragment.cuh"

namespace longwave::video {

/// What the softmax needs to know about a key tile.
struct alignas(8) KeyTileInfo {
  int keys;    ///< valid keys; the rest of the tile is padding
  float bias;  ///< added to their logits, in base 2
};

/// The softmax scale in base 2. Its sign is applied to the scores first, so that the largest score
/// always gives the largest logit.
struct LogitScale {
  float magnitude;  ///< never zero, which would turn a mask's -inf into NaN
  bool negative;
};

/// Replaces the columns from `keys` on.
template <int Frags>
__device__ inline void mask_columns(Accumulator (&frags)[Frags], int keys, float replacement) {
  const int limit = keys - column_of(0);
#pragma unroll
  for (int i = Frags - 1; i >= 0; --i) {
    if (keys >= kFrag * (i + 1)) {
      break;
    }
    frags[i] = generate(
        [&](int e) { return kFrag * i + e % 2 + e / 4 * 8 < limit ? frags[i].x[e] : replacement; });
  }
}

/// Online softmax with lazy rescaling. P = 2^(logit - reference), where the reference stands in for
/// the running row maximum. It is raised only when P would grow too large, so most
/// tiles need no shuffle and no rescaling of the accumulator.
class OnlineSoftmax {
 public:
  RowValues reference{-FLT_MAX, -FLT_MAX};
  /// This lane's part of the row sums of P. A row is spread over four lanes.
  RowValues sum{0, 0};

  /// Turns the scores Q K^T into P, in place. Returns whether the reference rose, to keep P within
  /// 2^kHeadroom, in which case the caller must scale its output accumulator by `correction`.
  template <int Frags>
  __device__ bool exponentiate(Accumulator (&scores)[Frags], const KeyTileInfo& tile,
                               const LogitScale& scale, RowValues& correction) {
    mask(scores, tile, scale);
    const RowValues top = lane_maxima(scores);
    RowValues offset;
    bool too_large = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      offset.x[row] = tile.bias - reference.x[row];
      too_large |= fmaf(top.x[row], scale.magnitude, offset.x[row]) > kHeadroom;
    }
    const bool raised = __any_sync(kAllLanes, too_large);
    if (raised) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float logit = row_max(top.x[row]) * scale.magnitude;
        const float higher = fmaxf(reference.x[row], logit + tile.bias);
        correction.x[row] = fast_exp2(reference.x[row] - higher);
        reference.x[row] = higher;
        sum.x[row] *= correction.x[row];
        // With a huge bias, logit + bias rounds to the bias. The bound keeps P finite then.
        offset.x[row] = fminf(tile.bias - higher, kHeadroom - logit);
      }
    }
    exponentiate_and_add<0, Frags>(scores, scale, offset, sum);
    return raised;
  }

  // The same without the maxima, in steps: `mask`, `try_exponentiate` on all fragments, `accept`.
  // The reference stays, and the sums show afterwards whether it could.

  template <int Frags>
  __device__ static void mask(Accumulator (&scores)[Frags], const KeyTileInfo& tile,
                              const LogitScale& scale) {
    if (tile.keys < kFrag * Frags || scale.negative) {
      if (scale.negative) {
        longwave::scale(scores, -1.0F);
      }
      mask_columns(scores, tile.keys, -kInfinity);
    }
  }

  /// Takes the fragments from `First` to `End`. `next_sum` starts as a copy of `sum`.
  template <int First, int End, int Frags>
  __device__ void try_exponentiate(Accumulator (&scores)[Frags], float bias,
                                   const LogitScale& scale, RowValues& next_sum) const {
    // Finite, or a masked score would give NaN, which hides the overflow of the others.
    const RowValues offset{fminf(bias - reference.x[0], FLT_MAX),
                           fminf(bias - reference.x[1], FLT_MAX)};
    exponentiate_and_add<First, End>(scores, scale, offset, next_sum);
  }

  /// Whether the whole warp's P is small enough for type `T`. If not, nothing has changed, and
  /// `try_rescale` is next.
  template <class T>
  __device__ bool accept(const RowValues& next_sum) {
    // In bf16 the limit leaves the accumulator room for values of up to 2^64.
    constexpr float kLimit = kIsFloat16<T> ? 0x1p15F : 0x1p40F;
    const bool too_large =
        __any_sync(kAllLanes, fmaxf(next_sum.x[0] - sum.x[0], next_sum.x[1] - sum.x[1]) > kLimit);
    sum = too_large ? sum : next_sum;
    return !too_large;
  }

  /// Raises the reference to the maxima of a P that was not accepted, and scales P and the sums.
  /// That fails if P has overflowed, or if the reference is too large to rise by so little. The
  /// caller must then compute the scores again, for `exponentiate`.
  template <int Frags>
  __device__ bool try_rescale(Accumulator (&probs)[Frags], const RowValues& next_sum,
                              RowValues& correction) {
    const RowValues top = lane_maxima(probs);
    RowValues higher;
    RowValues factors;
    bool fails = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float rise = fast_log2(fmaxf(row_max(top.x[row]), 1));
      higher.x[row] = reference.x[row] + rise;
      factors.x[row] = fast_exp2(reference.x[row] - higher.x[row]);
      fails |= rise > 120 || fabsf(higher.x[row] - reference.x[row] - rise) > 1;
    }
    if (__any_sync(kAllLanes, fails)) {
      return false;
    }
    reference = higher;
    sum = {next_sum.x[0] * factors.x[0], next_sum.x[1] * factors.x[1]};
    correction = factors;
    longwave::scale(probs, factors);
    return true;
  }

 private:
  static constexpr float kHeadroom = 8;

  template <int First, int End, int Frags>
  __device__ static void exponentiate_and_add(Accumulator (&scores)[Frags], const LogitScale& scale,
                                              const RowValues& offset, RowValues& sums) {
#pragma unroll
    for (int i = First; i < End; ++i) {
      scores[i] = generate(
          [&](int e) { return fast_exp2(fmaf(scores[i][e], scale.magnitude, offset[e])); });
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sums.x[row_half(e)] += scores[i][e];
      }
    }
  }

  template <int Frags>
  __device__ static RowValues lane_maxima(const Accumulator (&scores)[Frags]) {
    float top[4] = {scores[0].x[0], scores[0].x[1], scores[0].x[2], scores[0].x[3]};
#pragma unroll
    for (int i = 4; i < 8 * Frags; ++i) {
      top[i % 4] = fmaxf(top[i % 4], scores[i / 8].x[i % 8]);
    }
    return {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
  }
};

}  // namespace longwave::video
