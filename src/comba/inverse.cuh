// (I + L)^-1 for a strictly lower triangular L, by substitution. A power series in L would be
// shorter, but its terms grow like binomial coefficients when a key repeats.
#pragma once

#include "device/sm80/mma.cuh"

namespace longwave::comba {

using namespace device;

/// The inverse for a block on the diagonal, in fp32. Step j takes multiples of row j, which is
/// final by then, from the rows below it.
__device__ inline Accumulator invert_block(const Accumulator& lower) {
  const int lane = lane_index();
  Accumulator inverse = generate([](int e) { return row_of(e) == column_of(e) ? 1.0F : 0.0F; });
#pragma unroll
  for (int j = 0; j < kBlock - 1; ++j) {
    const int pivot_half = j / 8;
    float factor[2];
#pragma unroll
    for (int half = pivot_half; half < 2; ++half) {
      factor[half] =
          __shfl_sync(kAllLanes, lower.x[4 * pivot_half + 2 * half + j % 2], j % 8 / 2, 4);
    }
#pragma unroll
    for (int column = 0; column < 2 * (pivot_half + 1); ++column) {
      float* x = inverse.x + column / 2 * 4 + column % 2;
      const float pivot = __shfl_sync(kAllLanes, x[2 * pivot_half], j % 8 * 4 + lane % 4);
#pragma unroll
      for (int half = pivot_half; half < 2; ++half) {
        x[2 * half] -= factor[half] * pivot;
      }
    }
  }
  return inverse;
}

/// Block row `index` of the inverse X, from right to left:  X_j = -(sum over m > j of X_m L_mj)
/// D_j. `factors` holds the blocks L_mj below its diagonal, and on it their inverted neighbours
/// D_j. Operands are fp16 whatever the inputs are: their size is near 1, and bf16 has too few
/// digits.
template <int Blocks, class AnyTile>
__device__ inline void invert_row(Accumulator (&row)[Blocks], int index,
                                  const Accumulator& diagonal, const AnyTile& factors) {
#pragma unroll
  for (Accumulator& block : row) {
    block = {};
  }
#pragma unroll
  for (int m = Blocks - 1; m >= 0; --m) {
    if (m > index) {
      continue;
    }
    if (m == index) {
      row[m] = diagonal;
    } else {
      const Fragment sum = round_to<Float16>(row[m] * -1.0F);
      row[m] = {};
      mma_abt<Float16>(row[m], sum, load_transposed(factors, kBlock * m, kBlock * m));
    }
    const Fragment finished = round_to<Float16>(row[m]);
#pragma unroll
    for (int j = m - 1; j >= 0; --j) {
      mma_abt<Float16>(row[j], finished, load_transposed(factors, kBlock * m, kBlock * j));
    }
  }
}

}  // namespace longwave::comba
