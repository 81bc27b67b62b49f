// The l2 norms of the rows of a tile.
#pragma once

#include "comba/dispatch.h"
#include "comba/kernels.h"
#include "device/mma.cuh"

namespace longwave::comba {

/// bf16 kernels fold the reciprocal norms into their fp32 factors. In fp16 an operand such as
/// U / |k| would leave the type's range, so those kernels are given normalised copies.
template <class T>
inline constexpr bool kFusesL2Norm = !kIsFloat16<T>;

/// The arguments of either direction, as the recurrences take them.
template <class T, class Args>
Args with_l2norm_applied(Args args, GpuCall& call) {
  if (args.l2norm && !kFusesL2Norm<T>) {
    args.q = launch_normalize(args.q, call);
    args.k = launch_normalize(args.k, call);
    if (args.p) {
      args.p = launch_normalize(*args.p, call);
    }
    args.l2norm = false;
  }
  return args;
}

/// The squared lengths of the lane's two among the 16 rows from `first_row` on.
///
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

/// 1 / sqrt(|x|^2 + 1e-6). A row of zeros gets 1: any factor is right for it, and without l2norm
/// every square is given as zero.
__device__ inline float reciprocal_norm(float square) {
  return square == 0 ? 1 : fast_rsqrt(square + kL2NormEpsilon);
}

__device__ inline RowValues reciprocal_norms(const RowValues& squares) {
  return {reciprocal_norm(squares.x[0]), reciprocal_norm(squares.x[1])};
}

}  // namespace longwave::comba
