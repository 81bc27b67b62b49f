// Online softmax over a warp's 16 rows, in base 2.
#pragma once

#include <cfloat>

#include "device/fragment.cuh"

namespace longwave::video {

/// What the softmax must know of a tile of keys.
struct alignas(8) KeyTileInfo {
  int keys;    ///< that exist; the rest of the tile is padding
  float bias;  ///< of their logits, in base 2
};

/// A scale in base 2, split so that the largest product always has the largest logit.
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

/// Weights are 2^(logit - reference). The reference need not be the row's maximum: it is raised
/// only when a weight would pass 2^kHeadroom, so most tiles need no shuffle and no rescaling.
class OnlineSoftmax {
 public:
  RowValues reference{-FLT_MAX, -FLT_MAX};
  /// Of this lane's weights; the row's sum is spread over four lanes.
  RowValues sum{0, 0};

  /// Turns products q . k into weights. Returns whether the reference rose, in which case all that
  /// was summed with earlier weights must be scaled by `correction`.
  template <int Frags>
  __device__ bool exponentiate(Accumulator (&scores)[Frags], const KeyTileInfo& tile,
                               const LogitScale& scale, RowValues& correction) {
    if (tile.keys < kFrag * Frags || scale.negative) {
      mask(scores, tile.keys, scale.negative);
    }
    RowValues top = lane_maxima(scores);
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
        // A huge bias swallows the logit in rounding; its weights must still be finite.
        offset.x[row] = fminf(tile.bias - higher, kHeadroom - logit);
      }
    }
#pragma unroll
    for (Accumulator& frag : scores) {
      frag =
          generate([&](int e) { return fast_exp2(fmaf(frag.x[e], scale.magnitude, offset[e])); });
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sum.x[row_half(e)] += frag.x[e];
      }
    }
    return raised;
  }

 private:
  static constexpr float kHeadroom = 8;

  template <int Frags>
  __device__ static void mask(Accumulator (&scores)[Frags], int keys, bool negate) {
    if (negate) {
      longwave::scale(scores, -1.0F);
    }
    mask_columns(scores, keys, -kInfinity);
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
