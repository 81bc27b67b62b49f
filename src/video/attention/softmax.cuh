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
/// the running row maximum. It is raised only when an element of P would pass 2^kHeadroom, so most
/// tiles need no shuffle and no rescaling of the accumulator.
class OnlineSoftmax {
 public:
  RowValues reference{-FLT_MAX, -FLT_MAX};
  /// This lane's part of the row sums of P. A row is spread over four lanes.
  RowValues sum{0, 0};

  /// Turns the scores Q K^T into P, in place. Returns whether the reference rose, in which case the
  /// caller must scale its output accumulator by `correction`.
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
        // With a huge bias, logit + bias rounds to the bias. The bound keeps P finite then.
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
