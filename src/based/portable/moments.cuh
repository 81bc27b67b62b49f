// The running sums of key features times values. A warp holds those of one shift.
#pragma once

#include "based/portable/chunk.cuh"
#include "device/global.cuh"
#include "device/sync.cuh"

namespace longwave::based {

inline constexpr int kMomentThreads = kShifts * kWarpThreads;

/// The moments of some tokens in the workspace, in the order of the registers that hold them.
struct ParkedMoments {
  struct Rows {
    ParkedBlock values[kSliceBlocks];
    ParkedQuad totals;
  };
  Rows shifts[kShifts][2];
};

template <class T>
class Moments {
 public:
  __device__ explicit Moments(int shift) : shift_(shift) {}

  __device__ void load(const ParkedMoments& parked) {
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      const ParkedMoments::Rows& rows = parked.shifts[shift_][far];
#pragma unroll
      for (int i = 0; i < kSliceBlocks; ++i) {
        sums_[far].values[i] = rows.values[i].load();
      }
      reinterpret_cast<float4&>(sums_[far].totals) = rows.totals.load();
    }
  }

  __device__ void store(ParkedMoments& parked) {
    set_one(1);
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      ParkedMoments::Rows& rows = parked.shifts[shift_][far];
#pragma unroll
      for (int i = 0; i < kSliceBlocks; ++i) {
        rows.values[i].store(sums_[far].values[i]);
      }
      const float* totals = sums_[far].totals;
      rows.totals.store({totals[0], totals[1], totals[2], totals[3]});
    }
  }

  __device__ void absorb(const KeysAndValues<T>& chunk) {
    if constexpr (kIsFloat16<T>) {
      set_one(fit_vector(largest_key(chunk.k)));
    }
    const Pair one = pack<T>(one_, one_);
#pragma unroll
    for (int token = 0; token < kChunk; token += kBlock) {
      // Rows are dimensions here, so a rotation by one is four lanes.
      const Fragment k = load_transposed(chunk.k, token, 0);
      Features f[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Dimensions x{k.pairs[2 * half], k.pairs[2 * half + 1]};
        if constexpr (kIsFloat16<T>) {
          x = {multiply<T>(x.low, one), multiply<T>(x.high, one)};
        }
        f[half] =
            features_of<T>(x, x.from_lane(lane_index() + 4 * shift_, kWarpThreads), shift_, one);
      }
      Fragment v[kSliceBlocks];
      load_values(v, chunk.v, token);
      sums_[0].add<T>({f[0].near.low, f[0].near.high, f[1].near.low, f[1].near.high}, v);
      sums_[1].add<T>({f[0].far.low, f[0].far.high, f[1].far.low, f[1].far.high}, v);
    }
  }

  /// All the shifts' warps call this together, and meet at `all_shifts`.
  __device__ void publish(RoundedMoments<T>& rounded, float scale,
                          const NamedBarrier& all_shifts) const {
    RowValues factors[2];
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      factors[far] = coefficients(shift_, far == 1, scale);
    }
    float2 fitted{1, 1};
    if constexpr (kIsFloat16<T>) {
      const float excess = unfit(one_ * one_);
      const float2 mine = largest(factors);
      if (lane_index() == 0) {
        rounded.largest[shift_] = {mine.x * excess, mine.y * excess};
      }
      all_shifts.arrive_and_wait();
      float2 all{0, 0};
#pragma unroll
      for (const float2 other : rounded.largest) {
        all = {fmaxf(all.x, other.x), fmaxf(all.y, other.y)};
      }
      fitted = {fit<14>(all.x), fit<14>(all.y)};
      if (shift_ == 0 && lane_index() == 0) {
        rounded.unit = {unfit(fitted.x), unfit(fitted.y)};
      }
      fitted = {fitted.x * excess, fitted.y * excess};
    }
#pragma unroll
    for (int far = 0; far < 2; ++far) {
      const int first = kBlock * (2 * shift_ + far);
      const RowValues factor{factors[far].x[0] * fitted.x, factors[far].x[1] * fitted.x};
#pragma unroll
      for (int i = 0; i < kSliceBlocks; ++i) {
        store_block(rounded.values, first, kBlock * i, round_to<T>(sums_[far].values[i] * factor));
      }
      if (column_of(0) == 0) {
        for (const int e : {0, 2}) {
          rounded.totals[first + row_of(e)] = T(sums_[far].totals[e] * factors[far][e] * fitted.y);
        }
      }
    }
  }

 private:
  /// The sums are too large by one^2, as the features are.
  __device__ void set_one(float one) {
    if (kIsFloat16<T> && one != one_) {
      const float ratio = one * unfit(one_);
      const RowValues factor{ratio * ratio, ratio * ratio};
      sums_[0].scale_rows(factor, factor);
      sums_[1].scale_rows(factor, factor);
      one_ = one;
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

  WeightedSums sums_[2] = {};  ///< near and far
  int shift_;
  float one_ = 1;
};

}  // namespace longwave::based
