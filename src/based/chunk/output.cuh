// Weighted sums of values for 64 rows of a chunk, in one warpgroup: forwards the outputs of
// queries, backwards the gradients of the values of keys.
#pragma once

#include "based/chunk/work_tile.cuh"
#include "based/dispatch.h"
#include "device/mbarrier.cuh"

namespace longwave::based {

template <class Arch, class T, bool Backwards>
class Attend {
 public:
  /// The warp takes the chunk's rows from `top` on.
  __device__ Attend(const Params& params, const OwnRows<T>& own, const Summands<T>& chunk,
                    const LastColumn<Arch, T>& ones, int top)
      : params_(params), chunk_(chunk), ones_(ones), top_(top), x_{load_fragment(own.keys, 0, 0)} {
    if constexpr (kIsFloat16<T>) {
      fit_to_range();
    }
  }

  /// Adds the 64 tokens from `token` on; of the rows' own, each row takes those up to itself.
  __device__ void add_span(int token) {
    Accumulator dots[kSpanFrags];
    gemm_abt<Acc::kZeroInit>(Arch{}, dots, x_, chunk_.keys, token);
    const RowValues linear = unit_ * params_.scale;
    const RowValues quadratic = linear * (params_.scale / 2);
    gemm_wait<0>(Arch{}, dots);
    Fragment weights[kSpanFrags];
#pragma unroll
    for (int j = 0; j < kSpanFrags; ++j) {
      const int first = token + kFrag * j;
      const auto token_weights =
          Backwards ? ColumnValues::load(chunk_.factors.weights + first) : ColumnValues{1, 1, 1, 1};
      weights[j] = round_to<T>(generate([&](int e) {
        const float dot = dots[j][e];
        return fmaf(fmaf(dot, quadratic[e], linear[e]), dot, unit_[e]) * token_weights[e];
      }));
    }
    hide_later(weights, top_ - token);
    add(weights, chunk_.values, ones_, token);
  }

  /// Adds all tokens before the chunk. Comes after `add_span`.
  __device__ void add_history(const RoundedMoments<Arch, T>& moments, const Phase& published) {
    Fragment features[kFeatureFrags];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Pair one = pack<T>(one_.x[row], one_.x[row]);
      // Columns are dimensions here, two a lane: even rotations move lanes, odd ones also halves.
      Dimensions x[kShifts] = {row_dimensions(x_[0], row)};
      if constexpr (kIsFloat16<T>) {
        x[0] = x[0].times<T>(one);
      }
#pragma unroll
      for (int shift = 2; shift < kShifts; shift += 2) {
        x[shift] = x[0].from_lane(lane_index() % 4 + shift / 2, 4);
        x[shift - 1] = {__funnelshift_r(x[shift - 2].low, x[shift].low, 16),
                        __funnelshift_r(x[shift - 2].high, x[shift].high, 16)};
      }
#pragma unroll
      for (int block = 0; block < kFeatureFrags; ++block) {
        const Features f = features_of<T, true>({x[0], one}, {x[block / 2], one}, block / 2);
        const Dimensions chosen = block % 2 == 0 ? f.near : f.far;
        features[block].pairs[row] = chosen.low;
        features[block].pairs[row + 2] = chosen.high;
      }
    }
    published.wait();
    if constexpr (kIsFloat16<T>) {
      finish();
      adopt_units({pow2_inverse(moments.unit.x), pow2_inverse(moments.unit.y)});
    }
    add(features, moments.values, moments.rounded_totals, 0);
    finish();
  }

  /// Returns when the chunk and the moments have been read.
  __device__ void finish() { gemm_wait<0>(Arch{}, sums_); }

  /// `staging` turns fragments into whole lines.
  __device__ void store(const Work<T, Backwards>& work, int chunk, OwnRows<T>& staging) {
    const bool divide = !Backwards && params_.use_norm;
    const int rows = work.tokens_from(chunk) - top_;
    RowValues factor;
#pragma unroll
    for (const int e : {0, 2}) {
      const float denominator =
          sums_.totals[e] * totals_to_values_ + kDenominatorEpsilon * unit_[e];
      factor.x[e / 2] = __fdividef(1, divide ? denominator : unit_[e]);
      if (divide && params_.denominators.data != nullptr && work.slice == 0 && row_of(e) < rows &&
          column_of(0) == 0) {
        *params_.denominators.template at<float>(
            work.span.batch, work.first_token(chunk) + top_ + row_of(e), work.head) =
            denominator * pow2_inverse(unit_[e]);
      }
    }
    scale(sums_.values, factor);
    const std::int64_t step = work.step(params_.values_out.strides[1]);
    T* result =
        work.template rows<T>(params_.values_out, chunk) + top_ * step + work.slice * kSlice;
    store_rows(sums_.values, staging.values, result, step, rows, work.values);
  }

 private:
  template <int Steps, int Rows>
  __device__ void add(Fragment (&weights)[Steps], const Tile<T, Rows, kSlice>& values,
                      const ExtraColumn<Arch, T, Rows>& last_column, int row) {
    if constexpr (Backwards) {
      gemm_ab<Acc::kAdd>(Arch{}, sums_.values, weights, values, row);
    } else {
      gemm_ab(Arch{}, sums_, weights, values, last_column, row);
    }
  }

  /// Scales the sums as the products with moments that are too large by `excess` will be.
  __device__ void adopt_units(float2 excess) {
    const RowValues squares{one_.x[0] * one_.x[0], one_.x[1] * one_.x[1]};
    const RowValues ratio{squares.x[0] * pow2_inverse(unit_.x[0]),
                          squares.x[1] * pow2_inverse(unit_.x[1])};
    scale_rows(sums_, ratio * excess.x, ratio * excess.y);
    unit_ = squares * excess.x;
    totals_to_values_ = excess.x * pow2_inverse(excess.y);
  }

  __device__ void fit_to_range() {
    // A weight divided by its denominator is at most 1.
    const float largest_key = Backwards && params_.use_norm ? 0 : chunk_.largest_key();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Dimensions x = row_dimensions(x_[0], row);
      const float largest_own = row_max(larger_half(larger_magnitudes(x.low, x.high)));
      const float root_of_bound = 1 + fabsf(params_.scale) * kKeyDim * largest_own * largest_key;
      one_.x[row] = fit_vector(largest_own);
      unit_.x[row] = pow2_scale<14>(root_of_bound * root_of_bound);
    }
  }

  const Params& params_;
  const Summands<T>& chunk_;
  const LastColumn<Arch, T>& ones_;
  int top_;
  Fragment x_[1];
  ExtendedAccumulator sums_ = {};
  RowValues one_{1, 1};
  /// Weights and sums are too large by this power of two, which keeps fp16 weights in range.
  RowValues unit_{1, 1};
  float totals_to_values_ = 1;  ///< brings the totals to that unit
};

}  // namespace longwave::based
