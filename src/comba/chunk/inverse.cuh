// (I - N)^-1 for a strictly lower triangular N, by substitution. A power series in N would be
// shorter, but its terms grow like binomial coefficients when a key repeats.
#pragma once

#include "device/mma.cuh"

namespace longwave::comba {

/// A warp's shared memory for `invert_diagonal`. The padding keeps stores free of bank conflicts.
struct alignas(16) DiagonalScratch {
  float columns[kFrag][kFrag + 4];
};

/// Inverts a 16 x 16 submatrix on the diagonal in fp32, and writes it in fp16 to fragment `index`
/// of the diagonal of `tile`, transposed. Only the part of `lower` below its diagonal is read.
///
/// A lane solves for one column. All lanes read the same factors, and no read depends on a result,
/// so the time is not a multiple of shared memory's latency, which wgmma makes long.
template <class AnyTile>
__device__ inline void invert_diagonal(const Accumulator& lower, DiagonalScratch& scratch,
                                       AnyTile& tile, int index) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    scratch.columns[column_of(e)][row_of(e)] = e == 0 && lane_index() == 0 ? 1 : lower.x[e];
  }
  __syncwarp();
  // The 1 is read from shared memory: a constant identity would be hoisted out of the mainloop,
  // into 16 registers.
  const int column = lane_index() % kFrag;
  const float one = scratch.columns[0][0];
  float x[kFrag];
#pragma unroll
  for (int i = 0; i < kFrag; ++i) {
    x[i] = i == column ? one : 0;
  }
#pragma unroll
  for (int j = 0; j < kFrag - 1; ++j) {
#pragma unroll
    for (int first = (j + 1) / 4 * 4; first < kFrag; first += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(&scratch.columns[j][first]);
      const float factors[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = max(first, j + 1); i < first + 4; ++i) {
        x[i] += factors[i - first] * x[j];
      }
    }
  }
  // The two lanes that have a column write a half each.
  const int half = lane_index() / kFrag;
  Pair pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = half == 0 ? pack<Float16>(x[2 * i], x[2 * i + 1])
                         : pack<Float16>(x[2 * i + 8], x[2 * i + 9]);
  }
  store_shared_128(tile.address(kFrag * index, kFrag * index, column, 8 * half), pairs);
  __syncwarp();
}

/// Fragment row `index` of the inverse X, from right to left:  X_j = (sum over m > j of X_m N_mj)
/// D_j. `factors` holds the submatrices N_mj below its diagonal, and on it the transposes of the
/// inverted submatrices D_j. They are fp16 whatever the inputs are: their size is near 1, and bf16
/// has too few digits. Every row takes the same steps: the sum at its own fragment is replaced by
/// the identity.
template <int Frags, class AnyTile>
__device__ inline void invert_row(Accumulator (&row)[Frags], int index, const AnyTile& factors) {
  constexpr int kLast = Frags - 1;
  Fragment finished = load_transposed(factors, kFrag * kLast, kFrag * kLast);
  FragmentB operands[Frags][kLast];
#pragma unroll
  for (int j = kLast - 1; j >= 0; --j) {
#pragma unroll
    for (int m = kLast; m >= j; --m) {
      operands[m][j] = m == j ? load_b_transposed(factors, kFrag * j, kFrag * j)
                              : load_b(factors, kFrag * m, kFrag * j);
    }
  }
  for (Pair& pair : finished.pairs) {
    pair = index == kLast ? pair : 0;
  }
  row[kLast] = widen<Float16>(finished);
  const Pair unit = round_to<Float16>(identity()).pairs[0];
  Accumulator acc[kLast] = {};
#pragma unroll
  for (int j = kLast - 1; j >= 0; --j) {
#pragma unroll
    for (int left = j; left >= 0; --left) {
      mma<Float16>(acc[left], finished, operands[j + 1][left]);
    }
    Fragment sum = round_to<Float16>(acc[j]);
    if (j == index) {
      sum.pairs[0] = sum.pairs[3] = unit;
    }
    row[j] = {};
    mma<Float16>(row[j], sum, operands[j][j]);
    finished = round_to<Float16>(row[j]);
  }
}

}  // namespace longwave::comba
