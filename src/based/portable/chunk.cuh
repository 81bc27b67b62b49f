// What Based's kernels keep in shared memory.
#pragma once

#include "based/groups.h"
#include "based/portable/features.cuh"
#include "device/sm80/mma.cuh"

namespace longwave::based {

/// The value columns of one block.
inline constexpr int kSlice = 64;
inline constexpr int kSliceBlocks = kSlice / kBlock;

template <class T>
using KeyTile = Tile<T, kChunk, kKeyDim>;

template <class T>
struct KeysAndValues {
  KeyTile<T> k;
  Tile<T, kChunk, kSlice> v;
};

/// The largest magnitude among a chunk's fp16 keys. One warp's work.
__device__ inline float largest_key(const KeyTile<Float16>& k) {
  Pair largest = 0;
#pragma unroll
  for (int token = 0; token < kChunk; token += kBlock) {
    for (const Pair pair : load_block(k, token, 0).pairs) {
      largest = larger_magnitudes(largest, pair);
    }
  }
  return warp_max(larger_half(largest));
}

/// A row of sums over weighted values, and over the weights alone for the denominator.
struct WeightedSums {
  Accumulator values[kSliceBlocks];
  /// A product with eight columns of ones: both elements of a row are its total.
  float totals[4];

  /// Adds `weights` times 16 tokens' values, which come transposed.
  template <class T>
  __device__ void add(const Fragment& weights, const Fragment (&v)[kSliceBlocks], Pair top_counts,
                      Pair bottom_counts) {
#pragma unroll
    for (int i = 0; i < kSliceBlocks; ++i) {
      mma_abt<T>(values[i], weights, v[i]);
    }
    mma_half<T>(totals, weights, top_counts, bottom_counts);
  }

  template <class T>
  __device__ void add(const Fragment& weights, const Fragment (&v)[kSliceBlocks]) {
    add<T>(weights, v, pack<T>(1, 1), pack<T>(1, 1));
  }

  __device__ void scale_rows(const RowValues& of_values, const RowValues& of_totals) {
    scale(values, of_values);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      totals[e] *= of_totals[e];
    }
  }
};

template <class AnyTile>
__device__ inline void load_values(Fragment (&v)[kSliceBlocks], const AnyTile& tile, int row) {
#pragma unroll
  for (int i = 0; i < kSliceBlocks; ++i) {
    v[i] = load_transposed(tile, row, kBlock * i);
  }
}

/// The moments of all earlier tokens, times their coefficients, rounded for the tensor cores.
template <class T>
struct RoundedMoments {
  Tile<T, kFeatures, kSlice> values;
  T totals[kFeatures];
  /// fp16 only: the largest of each shift before rounding, and what undoes the scaling.
  float2 largest[kShifts];
  float2 unit;
};

}  // namespace longwave::based
