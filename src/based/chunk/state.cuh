// The running sums of key features times values, in one warpgroup.
//
// Warp w holds the two blocks of shift w, and one of the last shift. Only warps 0 and 1 own that
// third block; the others repeat it, because a warpgroup's product has 64 rows.
#pragma once

#include "based/chunk/tuning.h"
#include "based/chunk/work_tile.cuh"
#include "based/dispatch.h"
#include "device/sync.cuh"

namespace longwave::based {

/// What a replay needs of the moments' last column.
enum class Totals : std::uint8_t { kNone, kRounded, kExact };

template <class Arch, class T, bool Backwards>
class Moments {
 public:
  __device__ explicit Moments(int warp) : warp_(warp) {}

  __device__ static void meet() { NamedBarrier{1, kWarpgroupThreads}.arrive_and_wait(); }

  /// Comes before `absorb`. To replace the sums, all loads can be in flight at once.
  template <Acc Mode>
  __device__ void load(const ParkedMoments& parked) {
    const auto join = [](auto& sum, const auto& x) { sum = Mode == Acc::kAdd ? sum + x : x; };
    for_each_block([&](ExtendedAccumulator& sums, int block) {
      const ParkedMoments::Rows& rows = parked.blocks[block];
#pragma unroll
      for (int i = 0; i < kSliceFrags; ++i) {
        join(sums.values[i], rows.values[i].load());
      }
      const float2 totals = rows.totals[row_of(0)];
      join(sums.totals[0], totals.x);
      join(sums.totals[2], totals.y);
    });
  }

  __device__ void store(ParkedMoments& parked) {
    set_units({1, 1});
    for_each_block([&](const ExtendedAccumulator& sums, int block) {
      ParkedMoments::Rows& rows = parked.blocks[block];
#pragma unroll
      for (int i = 0; i < kSliceFrags; ++i) {
        rows.values[i].store(sums.values[i]);
      }
      if (column_of(0) == 0) {
        rows.totals[row_of(0)] = {sums.totals[0], sums.totals[2]};
      }
    });
  }

  /// Adds the state that the sequence starts from. Comes before `absorb`.
  __device__ void add_first_state(const Work<T, Backwards>& work) {
    const Strided& states = work.summed().first_state;
    const float* totals = states.at<float>(work.group.sequence, work.head) + work.params.value_dim;
    for_each_in_state(work, states, !Backwards || work.slice == 0 ? totals : nullptr,
                      states.strides[2],
                      [](float& sum, float stored, float coefficient, int /*copy*/) {
                        sum += Backwards ? __fdividef(stored, coefficient) : stored;
                      });
  }

  __device__ void store_last_state(const Work<T, Backwards>& work) {
    set_units({1, 1});
    if (!Backwards && warp_ == 0) {
      // The zeros that fill the last chunk have been counted as tokens.
      sums_[1].totals[2] += static_cast<float>(work.tokens_from(work.chunks));
    }
    const MutableStrided& parts = work.summed().last_totals;
    float* totals = parts.at<float>(work.group.sequence, Backwards ? work.scan : work.head);
    const bool writes_total = (Backwards || work.slice == 0) && column_of(0) == 0;
    for_each_in_state(work, work.summed().last_state, writes_total ? totals : nullptr,
                      parts.strides[2], [](float sum, float& stored, float coefficient, int copy) {
                        if (copy == 0) {
                          stored = Backwards ? sum * coefficient : sum;
                        }
                      });
  }

  /// Forwards, `last_column` holds ones. Backwards, this fills it.
  __device__ __forceinline__ void absorb(const Summands<T>& chunk,
                                         LastColumn<Arch, T>& last_column) {
    float one = 1;
    float weight_unit = 1;
    float offset_unit = 1;
    if constexpr (kIsFloat16<T>) {
      one = fit_vector(chunk.largest_key());
      if constexpr (Backwards) {
        weight_unit = pow2_scale<0>(fmaxf(largest(chunk.factors.weights), 0x1p-60F));
        offset_unit = pow2_scale<14>(fmaxf(largest(chunk.factors.offsets), 0x1p-24F));
      }
      set_units({one * one * weight_unit, one * one * weight_unit * offset_unit});
    }
    if constexpr (Backwards) {
      const int token = kWarpThreads * warp_ + lane_index();
      last_column.set(token, chunk.factors.offsets[token] * offset_unit);
      fence_proxy_async(Arch{});
      meet();
    }
    Fragment keys = load_transposed(chunk.keys, 0, 0);
#pragma unroll kUnrolled
    for (int token = 0; token < kChunk; token += kFrag) {
      const ColumnValues weights =
          Backwards ? ColumnValues::load(chunk.factors.weights + token) * weight_unit
                    : ColumnValues{};
      Fragment features[kBlocks][1];
      make_features(features, keys, pack<T>(one, one), weights);
      if (token + kFrag < kChunk) {
        keys = load_transposed(chunk.keys, token + kFrag, 0);
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        gemm_ab(Arch{}, sums_[i], features[i], chunk.values, last_column, token);
      }
      gemm_wait<kBlocks>(Arch{});  // frees the features of the step before
    }
    gemm_wait<0>(Arch{}, sums_[0], sums_[1], sums_[2]);
  }

  template <Totals Wanted>
  __device__ void publish(RoundedMoments<Arch, T>& rounded, float scale) {
    float2 fitted{1, 1};
    if constexpr (kIsFloat16<T>) {
      fitted = fit_to_range(rounded, scale);
    }
    for_each_block([&](const ExtendedAccumulator& sums, int block) {
      const RowValues factors = coefficients(block, scale);
#pragma unroll
      for (int i = 0; i < kSliceFrags; ++i) {
        store_fragment(rounded.values, kFrag * block, kFrag * i,
                       round_to<T>(sums.values[i] * (factors * fitted.x)));
      }
      // Two lanes of a row's four take one of their two rows each.
      const bool lower = column_of(0) == 2;
      const int row = kFrag * block + row_of(0) + (lower ? 8 : 0);
      const float upper_total = sums.totals[0] * factors[0];
      const float lower_total = sums.totals[2] * factors[2];
      const float total = (lower ? lower_total : upper_total) * fitted.y;
      if (column_of(0) <= 2 && Wanted == Totals::kRounded) {
        rounded.rounded_totals.set(row, total);
      } else if (column_of(0) <= 2 && Wanted == Totals::kExact) {
        rounded.totals[row] = total;
      }
    });
  }

 private:
  static constexpr int kBlocks = 3;
  static constexpr int kUnrolled = Tuning<Arch>::kStateUpdateUnroll;

  __device__ static float largest(const float (&x)[kChunk]) {
    return warp_max(largest_of_four(x + 4 * lane_index()));
  }

  /// Calls `visit(sums, index among the feature blocks)` for each block that the warp owns.
  template <class Visit>
  __device__ void for_each_block(Visit visit) {
    visit(sums_[0], 2 * warp_);
    visit(sums_[1], 2 * warp_ + 1);
    if (warp_ < 2) {
      visit(sums_[2], kFeatureFrags - 2 + warp_);
    }
  }

  /// The rows of `keys` are dimensions, so a rotation by one is four lanes.
  __device__ void make_features(Fragment (&features)[kBlocks][1], const Fragment& keys, Pair ones,
                                const ColumnValues& weights) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Homogeneous x{{keys.pairs[2 * half], keys.pairs[2 * half + 1]}, ones};
      if constexpr (kIsFloat16<T>) {
        x.vector = x.vector.times<T>(ones);
      }
      const Dimensions own = x.vector.from_lane(lane_index() + 4 * warp_, kWarpThreads);
      const Dimensions last = x.vector.from_lane(lane_index() + 4 * (kShifts - 1), kWarpThreads);
      if constexpr (Backwards) {
        const Pair weight = pack<T>(weights.x[2 * half], weights.x[2 * half + 1]);
        x = {x.vector.times<T>(weight), multiply<T>(ones, weight)};
      }
      const Features f = features_of<T, false>(x, {own, ones}, warp_);
      const bool near = warp_ == 0;
      const Dimensions blocks[kBlocks] = {
          f.near,
          f.far,
          {multiply<T>(x.vector.low, choose(near, last.low, ones)),
           multiply<T>(x.vector.high, choose(near, last.high, ones))}};
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        features[i][0].pairs[2 * half] = blocks[i].low;
        features[i][0].pairs[2 * half + 1] = blocks[i].high;
      }
    }
  }

  __device__ void set_units(float2 units) {
    if (kIsFloat16<T> && (units.x != units_.x || units.y != units_.y)) {
      const float2 ratio{units.x * pow2_inverse(units_.x), units.y * pow2_inverse(units_.y)};
#pragma unroll
      for (ExtendedAccumulator& sums : sums_) {
        scale_rows(sums, {ratio.x, ratio.x}, {ratio.y, ratio.y});
      }
      units_ = units;
    }
  }

  /// The factors that bring the values' sums and the totals into the range of fp16.
  __device__ float2 fit_to_range(RoundedMoments<Arch, T>& rounded, float scale) {
    float2 mine{0, 0};
    for_each_block([&](const ExtendedAccumulator& sums, int block) {
      const RowValues factors = coefficients(block, scale);
      const RowValues bounds = lane_bounds(sums.values);
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
        mine = {fmaxf(mine.x, fabsf(bounds[e] * factors[e])),
                fmaxf(mine.y, fabsf(sums.totals[e] * factors[e]))};
      }
    });
    const float2 undo{pow2_inverse(units_.x), pow2_inverse(units_.y)};
    rounded.bounds[0][warp_] = fmaxf(warp_max(mine.x) * undo.x, 0x1p-40F);
    rounded.bounds[1][warp_] = fmaxf(warp_max(mine.y) * undo.y, 0x1p-40F);
    meet();
    const float2 fitted{pow2_scale<14>(largest_of_four(rounded.bounds[0])),
                        pow2_scale<14>(largest_of_four(rounded.bounds[1]))};
    if (warp_ == 0) {
      rounded.unit = {pow2_inverse(fitted.x), pow2_inverse(fitted.y)};
    }
    return {fitted.x * undo.x, fitted.y * undo.y};
  }

  /// Calls `visit(sum, stored, coefficient, copy)` for each sum that has a place in `states`. The
  /// constant feature has eight copies, which together have the coefficient 1. The last column is
  /// at `totals`, unless that is null.
  template <class States, class Float, class Visit>
  __device__ void for_each_in_state(const Work<T, Backwards>& work, const States& states,
                                    Float* totals, std::int64_t totals_stride, Visit visit) {
    const Params& params = work.params;
    for_each_block([&](ExtendedAccumulator& sums, int block) {
#pragma unroll
      for (int first = 0; first < 4; first += 2) {
        const auto [a, b] = factors_of(block, row_of(first));
        if (b > params.key_dim) {
          continue;
        }
        const float coefficient = b == 0 ? 1 : coefficients(block, params.scale)[first];
        const int copy = b == 0 ? row_of(0) : 0;
        const int index = state_row(params.key_dim, a, b);
        auto* row = states.template at<float>(work.group.sequence, work.head, index);
#pragma unroll
        for (int j = 0; j < 4 * kSliceFrags; ++j) {
          const int e = first + j % 2 + j / 2 % 2 * 4;
          if (const int column = j / 4 * kFrag + column_of(e); column < work.values) {
            visit(sums.values[j / 4].x[e], row[work.slice * kSlice + column], coefficient, copy);
          }
        }
        if (totals != nullptr) {
          visit(sums.totals[first], totals[index * totals_stride], coefficient, copy);
        }
      }
    });
  }

  ExtendedAccumulator sums_[kBlocks] = {};  ///< only even totals are read
  int warp_;
  float2 units_{1, 1};  ///< by which values and totals are too large, as the fp16 operands are
};

}  // namespace longwave::based
