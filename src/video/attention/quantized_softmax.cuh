// The arithmetic between and after the two INT8 GEMMs of a key tile, for a warp's 16 rows:
//
//     logit = scale S + bias                  S = Q K^T in int32; the bias includes q . centre
//     P     = round(255 2^(logit - the row's maximum in this tile))
//     O    += weight (P V) value scales       P V in int32; the weight undoes the scale of P
//
// Each tile has its own scale for P, so a heavy key costs precision only to its tile's other keys.
// Those are rounded with a dither: to nearest, all under 1 / 510 of the heavy key would vanish.
// Row sums are those of P as rounded.
#pragma once

#include <climits>

#include "device/int8.cuh"
#include "video/attention/softmax.cuh"

namespace longwave::video {

/// For a tile of `Frags` x 16 keys.
template <int Frags>
class QuantizedSoftmax {
 public:
  using Scores = IntAccumulator[Frags];

  /// `key_scale` is that of the lane's keys. The others are of its rows, in base 2.
  __device__ QuantizedSoftmax(Scores& scores, int keys, float key_scale,
                              const RowValues& query_scales, const RowValues& biases) {
    if (keys < kFrag * Frags) {
      mask(scores, keys);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales_.x[row] = fmaf(query_scales.x[row], key_scale, kLeastScale);
      // Rounded so that no element passes its byte, however large the logits.
      const float top = row_max(__fmul_ru(lane_maximum(scores, row), scales_.x[row]));
      offsets_.x[row] = __fsub_rd(kLog2OfLargest, top);
      levels_.x[row] = biases.x[row] - offsets_.x[row];
    }
  }

  /// P for the 32 keys of step `step` of P V.
  __device__ ByteFragment exponentiate(const Scores& scores, int step) {
    ByteFragment probs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int frag = 2 * step + i / 2;
      const int row = i % 2;
      const auto dithered = [&](int column) {
        const float score = scores[frag].x[2 * row + column % 2 + column / 2 * 4];
        return fast_exp2(fmaf(score, scales_.x[row], offsets_.x[row])) + dither(4 * frag + column);
      };
      probs.words[i] = pack_bytes<1>(dithered(0), dithered(1), dithered(2), dithered(3));
      sums_[row] = __dp4a(probs.words[i], 0x01010101U, sums_[row]);
    }
    return probs;
  }

  /// Raises the online softmax's reference if this tile needs it, and then rescales `output`.
  template <int OutputFrags>
  __device__ void raise_reference(OnlineSoftmax& softmax,
                                  Accumulator (&output)[OutputFrags]) const {
    RowValues& reference = softmax.reference;
    if (__any_sync(kAllLanes, levels_.x[0] - reference.x[0] > kHeadroom ||
                                  levels_.x[1] - reference.x[1] > kHeadroom)) {
      RowValues correction;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float higher = fmaxf(reference.x[row], levels_.x[row]);
        correction.x[row] = fast_exp2(reference.x[row] - higher);
        reference.x[row] = higher;
        softmax.sum.x[row] *= correction.x[row];
      }
      scale(output, correction);
    }
  }

  /// After both of those: adds the tile to the row sums, and returns the weights of its P V.
  __device__ RowValues weigh(OnlineSoftmax& softmax) const {
    RowValues weights;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weights.x[row] = fast_exp2(levels_.x[row] - softmax.reference.x[row]);
      softmax.sum.x[row] = fmaf(sums_[row], weights.x[row], softmax.sum.x[row]);
    }
    return weights;
  }

 private:
  static constexpr float kHeadroom = 4;
  /// log2(254.98), which leaves room for the dither and for the error of exp2.
  static constexpr float kLog2OfLargest = 7.99424F;
  /// A masked score then gives a zero in P, even where a query or the keys are zero. It changes a
  /// logit by 2^-26 of its score, which is under 2^22 and typically 2^14.
  static constexpr float kLeastScale = 0x1p-26F;

  /// A float of size 2^15 has its integer part in byte 1. The fractions of a lane's columns cover
  /// (0, 1) evenly, and those of neighbours are far apart.
  static constexpr float dither(int column) {
    constexpr int kColumns = 4 * Frags;
    return 0x1p15F + (column * 23 % kColumns + 0.5F) / kColumns;
  }

  __device__ static void mask(Scores& scores, int keys) {
    const int limit = keys - column_of(0);
#pragma unroll
    for (int i = Frags - 1; i >= 0; --i) {
      if (keys >= kFrag * (i + 1)) {
        break;
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        scores[i].x[e] = kFrag * i + e % 2 + e / 4 * 8 < limit ? scores[i].x[e] : INT_MIN;
      }
    }
  }

  /// On integers, where Hopper takes three at a time.
  __device__ static float lane_maximum(const Scores& scores, int row) {
    int top[2] = {INT_MIN, INT_MIN};
#pragma unroll
    for (int i = 0; i < 2 * Frags; ++i) {
      const int* pair = &scores[i / 2].x[2 * row + i % 2 * 4];
      top[i % 2] = __vimax3_s32(top[i % 2], pair[0], pair[1]);
    }
    return max(top[0], top[1]);
  }

  RowValues scales_;
  RowValues offsets_;
  RowValues levels_;  ///< the logit of a 1 in P
  unsigned sums_[2] = {};
};

/// Adds 16 columns of a tile's P V to the output. `value_scales` are theirs, in lane order.
__device__ inline void promote(Accumulator& output, const IntAccumulator& product,
                               const RowValues& weights, const float* value_scales) {
  const float4 four = reinterpret_cast<const float4*>(value_scales)[lane_index() % 4];
  const ColumnValues scales{four.x, four.y, four.z, four.w};
  output = generate([&](int e) { return fmaf(product.x[e] * scales[e], weights[e], output[e]); });
}

}  // namespace longwave::video
