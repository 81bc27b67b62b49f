// The l2 norms of the rows of a tile.
#pragma once

#include "comba/dispatch.h"
#include "device/mma.cuh"

namespace longwave::comba {

/// The squared lengths of the lane's two among the 16 rows from `first_row` on. Squares outgrow
/// fp16, so they are summed in fp32.
template <int Rows, int Columns>
__device__ inline RowValues row_squares(const Tile<Float16, Rows, Columns>& tile, int first_row) {
  RowValues sums{0, 0};
#pragma unroll 4
  for (int column = 0; column < Columns; column += kFrag) {
    const Accumulator x = widen<Float16>(load_fragment(tile, first_row, column));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      sums.x[row_half(e)] += x.x[e] * x.x[e];
    }
  }
  return {row_sum(sums.x[0]), row_sum(sums.x[1])};
}

/// bf16 has the range to sum squares in packed 16-bit FMAs. Short chains keep the rounding errors
/// small and unbiased, and they average out over a row. An MMA with ones adds the chains of all
/// lanes: shuffles would queue for shared memory.
template <int Rows, int Columns>
__device__ inline RowValues row_squares(const Tile<BFloat16, Rows, Columns>& tile, int first_row) {
  const Pair ones = pack<BFloat16>(1, 1);
  float sums[4] = {};
#pragma unroll
  for (int first = 0; first < Columns; first += 4 * kFrag) {
    Fragment chains{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Fragment x = load_fragment(tile, first_row, first + kFrag * i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto pair = as_vector<BFloat16>(x.pairs[j]);
        chains.pairs[j] = as_pair(__hfma2(pair, pair, as_vector<BFloat16>(chains.pairs[j])));
      }
    }
    mma_half<BFloat16>(sums, chains, ones, ones);
  }
  return {sums[0], sums[2]};
}

/// 1 / sqrt(|x|^2 + 1e-6). A row of zeros gets 1: any factor is right for it, and a large one could
/// overflow in fp16.
__device__ inline float reciprocal_norm(float square) {
  return square == 0 ? 1 : fast_rsqrt(square + kL2NormEpsilon);
}

__device__ inline RowValues reciprocal_norms(const RowValues& squares) {
  return {reciprocal_norm(squares.x[0]), reciprocal_norm(squares.x[1])};
}

}  // namespace longwave::comba
