// What Based's scan kernels keep in shared memory.
#pragma once

#include "based/groups.h"
#include "based/portable/features.cuh"
#include "device/sm80/mma.cuh"

namespace longwave::based {

/// The value columns of one block.
inline constexpr int kSlice = 64;
inline constexpr int kSliceBlocks = kSlice / kBlock;

/// The rows of a chunk that one warp answers.
inline constexpr int kSpanBlocks = 2;
inline constexpr int kSpan = kSpanBlocks * kBlock;

inline constexpr int kMomentThreads = kShifts * kWarpThreads;
inline constexpr int kLoadThreads = 2 * kWarpThreads;

template <class T>
using KeyTile = Tile<T, kChunk, kKeyDim>;
template <class T>
using ValueTile = Tile<T, kChunk, kSlice>;

/// The gradient of a token's numerator and denominator is weight * (d_o, offset).
struct alignas(16) TokenFactors {
  float weights[kChunk];  ///< 1 / denominator
  float offsets[kChunk];  ///< -d_o . o
};

/// The tokens of a chunk, as they enter sums.
template <class T>
struct Summands {
  KeyTile<T> keys;
  ValueTile<T> values;
  TokenFactors factors;  ///< in the backward pass
};

/// The largest magnitude among a chunk's fp16 keys. One warp's work, like the next.
__device__ inline float largest(const KeyTile<Float16>& keys) {
  Pair top[2] = {};
#pragma unroll
  for (int token = 0; token < kChunk; token += kBlock) {
    const Fragment block = load_block(keys, token, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      top[i % 2] = larger_magnitudes(top[i % 2], block.pairs[i]);
    }
  }
  return warp_max(larger_half(larger_magnitudes(top[0], top[1])));
}

__device__ inline float largest(const float (&x)[kChunk]) {
  const float4 four = reinterpret_cast<const float4*>(x)[lane_index()];
  return warp_max(fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
}

using ValueBlocks = RightFragment[kSliceBlocks];

template <class AnyTile>
__device__ inline void load_values(ValueBlocks& v, const AnyTile& tile, int row) {
#pragma unroll
  for (int i = 0; i < kSliceBlocks; ++i) {
    v[i] = load_right(tile, row, kBlock * i);
  }
}

/// 16 rows of sums over weighted values, and over one more column, the denominator's.
struct WeightedSums {
  Accumulator values[kSliceBlocks];
  /// A product with eight copies of that column: both elements of a row are its total.
  float totals[4];

  template <class T>
  __device__ void add(const Fragment& weights, const ValueBlocks& v) {
#pragma unroll
    for (int i = 0; i < kSliceBlocks; ++i) {
      mma<T>(values[i], weights, v[i]);
    }
  }

  template <class T>
  __device__ void add_totals(const Fragment& weights, const ColumnValues& column) {
    mma_half<T>(totals, weights, pack<T>(column.x[0], column.x[1]),
                pack<T>(column.x[2], column.x[3]));
  }

  __device__ void scale_rows(const RowValues& of_values, const RowValues& of_totals) {
    scale(values, of_values);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      totals[e] *= of_totals[e];
    }
  }
};

/// The moments of all earlier tokens, times their coefficients, rounded for the tensor cores.
template <class T>
struct RoundedMoments {
  Tile<T, kFeatures, kSlice> values;
  float totals[kFeatures];
  /// fp16 only, for values and totals: each shift's largest, and what undoes their scaling.
  float2 largest[kShifts];
  float2 unit;
};

}  // namespace longwave::based
