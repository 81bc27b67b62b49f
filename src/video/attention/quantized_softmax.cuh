// The arithmetic between and after the two 8-bit GEMMs of a key tile, for a warp's 16 rows:
//
//     logit = scale S + bias                  S = Q K^T in int32; the bias includes q . centre
//     P     = round(224 2^(logit - the row's maximum in this tile))
//     O    += weight (P V) value scales       P V in int32; the weight undoes the scale of P
//
// Each tile has its own scale for P, so a heavy key costs precision only to its tile's other keys.
// Those are rounded with a dither: to nearest, all under 1 / 448 of the heavy key would vanish.
// Row sums are those of P as rounded.
//
// These instructions, not the GEMMs, set the pace. So no integer is converted to a float:
//
// - The exponential is Schraudolph's. One integer multiply-add gives the logit in fixed point, and
//   read as a float that is 2^logit, interpolated linearly between powers of two. Against its mean
//   its error is 1.8% rms, less than that of rounding P to FP8.
// - Values are unsigned, so P V lies in [0, 2^24). Read as a float, it is itself times 2^-149.
#pragma once

#include "device/int8.cuh"
#include "quantized/format.h"
#include "video/attention/softmax.cuh"

namespace longwave::video {

/// Of a lane's two queries.
struct QueryFactors {
  RowValues scales;  ///< they include the softmax scale, in base 2
  RowValues bounds;  ///< on the magnitude of a score
};

/// Of a lane's two rows of P V, read as floats.
struct ProductWeights {
  RowValues weights;
  RowValues offsets;  ///< which take the values' zero point out
};

/// For a tile of `Frags` x 16 keys.
template <int Frags>
class QuantizedSoftmax {
 public:
  using Scores = IntAccumulator[Frags];

  /// Needs no scores, so it can overlap their GEMM. `key_scale` is that of the lane's keys.
  __device__ QuantizedSoftmax(int keys, float key_scale, const QueryFactors& queries)
      : keys_(keys) {
    bool may_wrap = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales_.x[row] = fmaf(queries.scales.x[row], key_scale, kLeastScale);
      slopes_[row] = __float2int_rn(fminf(fmaxf(scales_.x[row] * kOne, 1), kDepth / 2));
      may_wrap |= scales_.x[row] * queries.bounds.x[row] > kSafeLogit;
    }
    first_clamped_ = __any_sync(kAllLanes, may_wrap) ? 0 : keys;
  }

  /// Masks the scores, and finds the scale of P. The biases are in base 2.
  __device__ void find_maxima(Scores& scores, const RowValues& biases) {
    for_frags_past(keys_, [&](int frag, int e) {
      const bool exists = kFrag * frag + e % 2 + e / 4 * 8 < keys_ - column_of(0);
      scores[frag].x[e] = exists ? scores[frag].x[e] : kMasked;
    });
    int lane_tops[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      lane_tops[row] = lane_maximum(scores, row);
      const float own = __fmul_rn(lane_tops[row], scales_.x[row]);
      const float top = row_max(own);
      intercepts_[row] = kLargestBits + __float2int_rn(fmaxf((own - top) * kOne, -kDepth)) -
                         lane_tops[row] * slopes_[row];
      levels_.x[row] = top + (biases.x[row] + (kLog2OfWeightScale - kLog2OfLargest));
    }
    // Far below the maximum the bits turn negative, which gives a zero in P. Further down they
    // would wrap around, so masked scores are clamped, and all scores where logits can be huge.
    if (first_clamped_ < kFrag * Frags) {
      const int floors[2] = {lane_tops[0] - static_cast<int>(__fdividef(kDepth, slopes_[0])),
                             lane_tops[1] - static_cast<int>(__fdividef(kDepth, slopes_[1]))};
      for_frags_past(first_clamped_, [&](int frag, int e) {
        scores[frag].x[e] = max(scores[frag].x[e], floors[e / 2 % 2]);
      });
    }
  }

  /// P for the 32 keys of step `step` of P V.
  __device__ ByteFragment exponentiate(const Scores& scores, int step) {
    const float sign = lane_index() % 2 == 0 ? 1 : -1;
    ByteFragment probs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int frag = 2 * step + i / 2;
      const int row = i % 2;
      const auto dithered = [&](int column) {
        const int score = scores[frag].x[2 * row + column % 2 + column / 2 * 4];
        return fmaf(sign, dither(4 * frag + column),
                    __uint_as_float(score * slopes_[row] + intercepts_[row]));
      };
      probs.words[i] = round_to_uint8(dithered(0), dithered(1), dithered(2), dithered(3));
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

  /// After all of those: adds the tile to the row sums, and returns the weights of its P V.
  __device__ ProductWeights weigh(OnlineSoftmax& softmax) const {
    unsigned totals = sums_[0] + (sums_[1] << 16);
    totals += __shfl_xor_sync(kAllLanes, totals, 1);
    totals += __shfl_xor_sync(kAllLanes, totals, 2);
    ProductWeights result;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float weight = fast_exp2(levels_.x[row] - softmax.reference.x[row]) * kWeightScale;
      const unsigned total = row == 0 ? totals % (1 << 16) : totals >> 16;
      softmax.sum.x[row] = subnormal_fma(sums_[row], weight, softmax.sum.x[row]);
      result.weights.x[row] = weight;
      result.offsets.x[row] = subnormal_fma(quantized::kValueZero * total, -weight, 0);
    }
    return result;
  }

 private:
  /// In fixed point: a logit of 1, and one so far below the maximum that P is zero.
  static constexpr float kOne = 0x1p23F;
  static constexpr float kDepth = 0x1p30F;
  /// Twice this is less than the 390 octaves from kLargestBits down to -2^31, where the bits wrap.
  static constexpr float kSafeLogit = 192;

  /// Here the interpolation has its mean error, so a heavy key is not biased against the tail.
  static constexpr float kLargest = 224;
  static constexpr float kLog2OfLargest = 7.807355F;
  static constexpr unsigned kLargestBits = __builtin_bit_cast(unsigned, kLargest);
  static_assert(kFrag * Frags * kLargest < 1 << 16, "sums fit in 16 bits, and P V in 24");

  /// Weights stay finite within the headroom, and leave a factor of 2^-27 in the output and sums.
  static constexpr float kHeadroom = 4;
  static constexpr float kWeightScale = 0x1p122F;
  static constexpr float kLog2OfWeightScale = 149 - 122;

  /// A lane of masked scores then has zeros in P, even where a query or the keys are zero. The
  /// least scale changes a logit by 2^-26 of its score, which is under 2^22 and typically 2^14.
  static constexpr int kMasked = -(1 << 30) + 1;
  static constexpr float kLeastScale = 0x1p-26F;
  static_assert(1.05F * kLargest * 0x1p-16F < 0.25F / (4 * Frags),
                "16 octaves down, the largest dither still rounds P to zero");

  /// A lane's columns cover (-1/2, 1/2) evenly, and neighbours are far apart. Odd lanes negate it,
  /// which fills the gaps, and leaves a short tile without a bias.
  static constexpr float dither(int column) {
    constexpr int kColumns = 4 * Frags;
    return (column * 23 % kColumns + 0.25F) / kColumns - 0.5F;
  }

  /// Calls `visit(frag, e)` for the elements of each fragment that does not end before `key`.
  template <class Visit>
  __device__ static void for_frags_past(int key, Visit visit) {
#pragma unroll
    for (int frag = Frags - 1; frag >= 0; --frag) {
      if (key >= kFrag * (frag + 1)) {
        break;
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        visit(frag, e);
      }
    }
  }

  /// Hopper takes three integers at a time.
  __device__ static int lane_maximum(const Scores& scores, int row) {
    int top[2] = {kMasked, kMasked};
#pragma unroll
    for (int i = 0; i < 2 * Frags; ++i) {
      const int* pair = &scores[i / 2].x[2 * row + i % 2 * 4];
      top[i % 2] = __vimax3_s32(top[i % 2], pair[0], pair[1]);
    }
    return max(top[0], top[1]);
  }

  int keys_;
  int first_clamped_;
  RowValues scales_;
  /// The bits of P are score * slope + intercept, modulo 2^32.
  unsigned slopes_[2];
  unsigned intercepts_[2];
  RowValues levels_;  ///< the reference at which a weight is kWeightScale
  unsigned sums_[2] = {};
};

/// Adds 16 columns of a tile's P V to the output. `value_scales` are theirs, in lane order.
__device__ inline void promote(Accumulator& output, const IntAccumulator& product,
                               const ProductWeights& rows, const float* value_scales) {
  const float4 four = reinterpret_cast<const float4*>(value_scales)[lane_index() % 4];
  const ColumnValues scales{four.x, four.y, four.z, four.w};
  output = generate([&](int e) {
    return fmaf(subnormal_fma(product.x[e], rows.weights[e], rows.offsets[e]), scales[e],
                output[e]);
  });
}

}  // namespace longwave::video
