// The running sums of key features times values. A warp holds those of one shift.
#pragma once

#include "based/backends.h"
#include "based/portable/work.cuh"
#include "device/sync.cuh"

namespace longwave::based {

template <class T, bool Backwards>
class Moments {
 public:
  __device__ explicit Moments(int shift) : shift_(shift) {}

  /// Comes before `absorb`.
  __device__ void add(const ParkedMoments& parked) {
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      const ParkedMoments::Rows& rows = parked.shifts[shift_][far];
#pragma unroll
      for (int i = 0; i < kSliceBlocks; ++i) {
        Accumulator& sums = sums_[far].values[i];
        const Accumulator more = rows.values[i].load();
        sums = generate([&](int e) { return sums[e] + more[e]; });
      }
      const float4 totals = rows.totals.load();
      sums_[far].totals[0] += totals.x;
      sums_[far].totals[2] += totals.z;
    }
  }

  __device__ void store(ParkedMoments& parked) {
    set_units({1, 1});
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      ParkedMoments::Rows& rows = parked.shifts[shift_][far];
#pragma unroll
      for (int i = 0; i < kSliceBlocks; ++i) {
        rows.values[i].store(sums_[far].values[i]);
      }
      rows.totals.store({sums_[far].totals[0], 0, sums_[far].totals[2], 0});
    }
  }

  /// Adds the state that the sequence starts from. Comes before `absorb`.
  __device__ void add_first_state(const Work<T, Backwards>& work) {
    const bool with_total = !Backwards || work.slice == 0;
    for_each_in_state(work, work.summed().first_state, with_total,
                      [](float& sum, float stored, float coefficient, int /*copy*/) {
                        sum += Backwards ? __fdividef(stored, coefficient) : stored;
                      });
  }

  __device__ void store_last_state(const Work<T, Backwards>& work) {
    set_units({1, 1});
    if (!Backwards && shift_ == 0) {
      // The zeros that fill the last chunk have been counted as tokens.
      sums_[1].totals[2] += static_cast<float>(work.tokens_from(work.chunks));
    }
    for_each_in_state(work, work.summed().last_state, work.slice == 0 && column_of(0) == 0,
                      [](float sum, float& stored, float coefficient, int copy) {
                        if (copy == 0) {
                          stored = Backwards ? sum * coefficient : sum;
                        }
                      });
  }

  __device__ void absorb(const Summands<T>& chunk) {
    float one = 1;
    float weight_unit = 1;
    float offset_unit = 1;
    if constexpr (kIsFloat16<T>) {
      one = fit_vector(based::largest(chunk.keys));
      if constexpr (Backwards) {
        weight_unit = fit<0>(fmaxf(based::largest(chunk.factors.weights), 0x1p-60F));
        offset_unit = fit<14>(fmaxf(based::largest(chunk.factors.offsets), 0x1p-24F));
      }
      set_units({one * one * weight_unit, one * one * weight_unit * offset_unit});
    }
    const Pair ones = pack<T>(one, one);
#pragma unroll 2
    for (int token = 0; token < kChunk; token += kBlock) {
      ColumnValues weights{1, 1, 1, 1};
      ColumnValues last_column{1, 1, 1, 1};
      if constexpr (Backwards) {
        weights = ColumnValues::load(chunk.factors.weights + token) * weight_unit;
        last_column = ColumnValues::load(chunk.factors.offsets + token) * offset_unit;
      }
      // Rows are dimensions here, so a rotation by one is four lanes.
      const Fragment keys = load_transposed(chunk.keys, token, 0);
      ValueBlocks v;
      load_values(v, chunk.values, token);
      Features f[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Homogeneous x{{keys.pairs[2 * half], keys.pairs[2 * half + 1]}, ones};
        if constexpr (kIsFloat16<T>) {
          x.vector = x.vector.times<T>(ones);
        }
        const Homogeneous y{x.vector.from_lane(lane_index() + 4 * shift_, kWarpThreads), ones};
        if constexpr (Backwards) {
          const Pair weight = pack<T>(weights.x[2 * half], weights.x[2 * half + 1]);
          x = {x.vector.times<T>(weight), multiply<T>(ones, weight)};
        }
        f[half] = features_of<T, false>(x, y, shift_);
      }
      const Fragment blocks[2] = {{f[0].near.low, f[0].near.high, f[1].near.low, f[1].near.high},
                                  {f[0].far.low, f[0].far.high, f[1].far.low, f[1].far.high}};
#pragma unroll
      for (int far = 0; far < 2; ++far) {
        sums_[far].add<T>(blocks[far], v);
        sums_[far].add_totals<T>(blocks[far], last_column);
      }
    }
  }

  /// All the shifts' warps call this together, and meet at `all_shifts`.
  __device__ void publish(RoundedMoments<T>& rounded, float scale,
                          const NamedBarrier& all_shifts) const {
    const RowValues factors[2] = {coefficients(shift_, false, scale),
                                  coefficients(shift_, true, scale)};
    float2 fitted{1, 1};
    if constexpr (kIsFloat16<T>) {
      const float2 undo{unfit(units_.x), unfit(units_.y)};
      const float2 mine = largest(factors);
      if (lane_index() == 0) {
        rounded.largest[shift_] = {mine.x * undo.x, mine.y * undo.y};
      }
      all_shifts.arrive_and_wait();
      float2 all{0x1p-40F, 0x1p-40F};
#pragma unroll
      for (const float2 other : rounded.largest) {
        all = {fmaxf(all.x, other.x), fmaxf(all.y, other.y)};
      }
      fitted = {fit<14>(all.x), fit<14>(all.y)};
      if (shift_ == 0 && lane_index() == 0) {
        rounded.unit = {unfit(fitted.x), unfit(fitted.y)};
      }
      fitted = {fitted.x * undo.x, fitted.y * undo.y};
    }
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      const int first = kBlock * (2 * shift_ + far);
      const RowValues factor = factors[far] * fitted.x;
#pragma unroll
      for (int i = 0; i < kSliceBlocks; ++i) {
        store_block(rounded.values, first, kBlock * i, round_to<T>(sums_[far].values[i] * factor));
      }
      for (const int e : {0, 2}) {
        rounded.totals[first + row_of(e)] = sums_[far].totals[e] * factors[far][e] * fitted.y;
      }
    }
  }

 private:
  __device__ void set_units(float2 units) {
    if (kIsFloat16<T> && (units.x != units_.x || units.y != units_.y)) {
      const float2 ratio{units.x * unfit(units_.x), units.y * unfit(units_.y)};
      for (WeightedSums& sums : sums_) {
        sums.scale_rows({ratio.x, ratio.x}, {ratio.y, ratio.y});
      }
      units_ = units;
    }
  }

  /// The largest magnitudes of the values' sums and of the totals, times `factors`.
  [[nodiscard]] __device__ float2 largest(const RowValues (&factors)[2]) const {
    float2 top{0, 0};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const WeightedSums& sums = sums_[i / 2];
      const int first = 2 * (i % 2);
      float row = 0;
#pragma unroll
      for (int j = 0; j < 4 * kSliceBlocks; ++j) {
        row = fmaxf(row, fabsf(sums.values[j / 4].x[first + j % 2 + j / 2 % 2 * 4]));
      }
      const float factor = fabsf(factors[i / 2][first]);
      top = {fmaxf(top.x, row * factor), fmaxf(top.y, fabsf(sums.totals[first]) * factor)};
    }
    return {warp_max(top.x), warp_max(top.y)};
  }

  /// Calls `visit(sum, stored, coefficient, copy)` for each sum that has a place in `states`. The
  /// constant feature has eight copies, which together have the coefficient 1.
  template <class States, class Visit>
  __device__ void for_each_in_state(const Work<T, Backwards>& work, const States& states,
                                    bool with_total, Visit visit) {
    const Params& params = work.params;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int far = n / 2;
      const int first = 2 * (n % 2);
      const auto [a, b] = factors_of(shift_, far == 1, row_of(first));
      if (b > params.key_dim) {
        continue;
      }
      const float coefficient = b == 0 ? 1 : coefficients(shift_, far == 1, params.scale)[first];
      const int copy = b == 0 ? row_of(0) : 0;
      auto* row = states.template at<float>(work.group.sequence, work.head,
                                            state_row(params.key_dim, a, b));
#pragma unroll
      for (int j = 0; j < 4 * kSliceBlocks; ++j) {
        const int e = first + j % 2 + j / 2 % 2 * 4;
        if (const int column = j / 4 * kBlock + column_of(e); column < work.values) {
          visit(sums_[far].values[j / 4].x[e], row[work.slice * kSlice + column], coefficient,
                copy);
        }
      }
      if (with_total) {
        visit(sums_[far].totals[first], row[params.value_dim], coefficient, copy);
      }
    }
  }

  WeightedSums sums_[2] = {};  ///< near and far; only even totals are read
  int shift_;
  float2 units_{1, 1};  ///< by which values and totals are too large, as the fp16 operands are
};

}  // namespace longwave::based
