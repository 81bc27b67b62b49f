// Weighted sums of values for 32 rows of a chunk, in one warp: forwards the outputs of queries,
// backwards the gradients of the values of keys.
#pragma once

#include "based/backends.h"
#include "based/portable/work.cuh"

namespace longwave::based {

template <class T, bool Backwards>
class Attend {
 public:
  /// Takes the rows from `first` on.
  __device__ Attend(const Params& params, const KeyTile<T>& rows, const Summands<T>& chunk,
                    int first)
      : params_(params), chunk_(chunk), first_(first) {
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      x_[i] = load_block(rows, first + kBlock * i, 0);
      one_[i] = unit_[i] = {1, 1};
    }
    if constexpr (kIsFloat16<T>) {
      fit_to_range();
    }
  }

  /// Adds all tokens before the chunk. Comes after `add_span`.
  __device__ void add_history(const RoundedMoments<T>& moments) {
    if constexpr (kIsFloat16<T>) {
      adopt_units({unfit(moments.unit.x), unfit(moments.unit.y)});
    }
    // Columns are dimensions here, two a lane: even rotations move lanes, odd ones also halves.
    Dimensions rotated[2 * kSpanBlocks][kShifts];
    Pair one[2 * kSpanBlocks];
#pragma unroll
    for (int n = 0; n < 2 * kSpanBlocks; ++n) {
      Dimensions(&x)[kShifts] = rotated[n];
      one[n] = pack<T>(one_[n / 2].x[n % 2], one_[n / 2].x[n % 2]);
      x[0] = row_dimensions(x_[n / 2], n % 2);
      if constexpr (kIsFloat16<T>) {
        x[0] = x[0].times<T>(one[n]);
      }
#pragma unroll
      for (int shift = 2; shift < kShifts; shift += 2) {
        x[shift] = x[0].from_lane(lane_index() % 4 + shift / 2, 4);
        x[shift - 1] = {__funnelshift_r(x[shift - 2].low, x[shift].low, 16),
                        __funnelshift_r(x[shift - 2].high, x[shift].high, 16)};
      }
    }
#pragma unroll
    for (int block = 0; block < 2 * kShifts; ++block) {
      const int shift = block / 2;
      const auto features = [&](int n) {
        const Features f =
            features_of<T, true>({rotated[n][0], one[n]}, {rotated[n][shift], one[n]}, shift);
        return block % 2 == 0 ? f.near : f.far;
      };
      ValueBlocks v;
      load_values(v, moments.values, kBlock * block);
      const auto totals = ColumnValues::load(moments.totals + kBlock * block);
#pragma unroll
      for (int i = 0; i < kSpanBlocks; ++i) {
        const Dimensions top = features(2 * i);
        const Dimensions bottom = features(2 * i + 1);
        add(i, {top.low, bottom.low, top.high, bottom.high}, v, totals);
      }
    }
  }

  /// Adds the 32 tokens from `token` on; of the rows' own, each row takes those up to itself.
  template <bool OwnSpan>
  __device__ void add_span(int token) {
    Fragment weights[kSpanBlocks][kSpanBlocks];
#pragma unroll
    for (int j = 0; j < kSpanBlocks; ++j) {
      const RightFragment keys = load_right_transposed(chunk_.keys, token + kBlock * j, 0);
      const auto token_weights =
          Backwards ? ColumnValues::load(chunk_.factors.weights + token + kBlock * j)
                    : ColumnValues{1, 1, 1, 1};
#pragma unroll
      for (int i = OwnSpan ? j : 0; i < kSpanBlocks; ++i) {
        Accumulator dots{};
        mma<T>(dots, x_[i], keys);
        weights[j][i] = round_to<T>(generate([&](int e) {
          const float linear = unit_[i][e] * params_.scale;
          const float weight =
              fmaf(fmaf(dots[e], linear * params_.scale / 2, linear), dots[e], unit_[i][e]);
          return OwnSpan && i == j && column_of(e) > row_of(e) ? 0 : weight * token_weights[e];
        }));
      }
    }
#pragma unroll
    for (int j = 0; j < kSpanBlocks; ++j) {
      ValueBlocks v;
      load_values(v, chunk_.values, token + kBlock * j);
#pragma unroll
      for (int i = OwnSpan ? j : 0; i < kSpanBlocks; ++i) {
        add(i, weights[j][i], v, {1, 1, 1, 1});
      }
    }
  }

  /// The warp's own rows of `staging` turn fragments into whole lines.
  __device__ void store(const Work<T, Backwards>& work, int chunk, ValueTile<T>& staging) {
    const bool divide = !Backwards && params_.use_norm;
    const bool with_denominators =
        divide && params_.denominators.data != nullptr && work.slice == 0;
    const std::int64_t step = work.step(params_.values_out.strides[1]);
    T* result = work.template rows<T>(params_.values_out, chunk) + work.slice * kSlice;
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      const int first = first_ + kBlock * i;
      const int rows = work.tokens_from(chunk) - first;
      RowValues factor;
#pragma unroll
      for (const int e : {0, 2}) {
        const float denominator =
            sums_[i].totals[e] * totals_to_values_ + kDenominatorEpsilon * unit_[i][e];
        factor.x[e / 2] = __fdividef(1, divide ? denominator : unit_[i][e]);
        if (with_denominators && row_of(e) < rows && column_of(0) == 0) {
          *params_.denominators.template at<float>(
              work.span.batch, work.first_token(chunk) + first + row_of(e), work.head) =
              denominator * unfit(unit_[i][e]);
        }
      }
      scale(sums_[i].values, factor);
      if (work.values == kSlice) {
        store_lines(sums_[i].values, staging, first, result + first * step, step, rows);
      } else {
        store_rows(sums_[i].values, result + first * step, step, rows, work.values);
      }
    }
  }

 private:
  __device__ void add(int i, const Fragment& weights, const ValueBlocks& v,
                      const ColumnValues& last_column) {
    sums_[i].add<T>(weights, v);
    if constexpr (!Backwards) {
      sums_[i].add_totals<T>(weights, last_column);
    }
  }

  /// Scales the sums as the products with moments that are too large by `excess` will be.
  __device__ void adopt_units(float2 excess) {
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      const RowValues squares{one_[i].x[0] * one_[i].x[0], one_[i].x[1] * one_[i].x[1]};
      const RowValues ratio{squares.x[0] * unfit(unit_[i].x[0]),
                            squares.x[1] * unfit(unit_[i].x[1])};
      sums_[i].scale_rows(ratio * excess.x, ratio * excess.y);
      unit_[i] = squares * excess.x;
    }
    totals_to_values_ = excess.x * unfit(excess.y);
  }

  __device__ void fit_to_range() {
    // A weight divided by its denominator is at most 1.
    const float largest_key = Backwards && params_.use_norm ? 0 : largest(chunk_.keys);
#pragma unroll
    for (int n = 0; n < 2 * kSpanBlocks; ++n) {
      const Dimensions x = row_dimensions(x_[n / 2], n % 2);
      const float largest_own = row_max(larger_half(larger_magnitudes(x.low, x.high)));
      const float root_of_bound = 1 + fabsf(params_.scale) * kKeyDim * largest_own * largest_key;
      one_[n / 2].x[n % 2] = fit_vector(largest_own);
      unit_[n / 2].x[n % 2] = fit<14>(root_of_bound * root_of_bound);
    }
  }

  const Params& params_;
  const Summands<T>& chunk_;
  int first_;
  Fragment x_[kSpanBlocks];
  WeightedSums sums_[kSpanBlocks] = {};
  RowValues one_[kSpanBlocks];
  /// Weights and sums are too large by this power of two, which keeps fp16 weights in range.
  RowValues unit_[kSpanBlocks];
  float totals_to_values_ = 1;  ///< brings the totals to that unit
};

}  // namespace longwave::based
