// The functions of device/sm90/gemm.cuh on mma.sync. Nothing is left in flight.
#pragma once

#include "device/mma.cuh"

namespace longwave::device {

/// One more column for a right operand.
template <class T, int Rows>
struct alignas(16) ExtraColumn {
  T values[Rows];

  __device__ void set(int row, float x) { values[row] = static_cast<T>(x); }
  [[nodiscard]] __device__ Pair pair(int row) const {
    return *reinterpret_cast<const Pair*>(values + row);
  }
};

__device__ inline void fence_for_async_units() {}

template <int Count, int AtLaunch>
__device__ inline void set_registers() {
  static_assert(Count == AtLaunch);
}

template <int Pending, class... Finished>
__device__ inline void wait_for_products(Finished&... /*finished*/) {}

/// sums (+)= a times the blocks `right(step, block)`
template <Sums Mode, class T, int Blocks, int Steps, class Right>
__device__ inline void multiply_blocks(Accumulator (&sums)[Blocks], const Fragment (&a)[Steps],
                                       Right right) {
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
#pragma unroll
    for (int j = 0; j < Blocks; ++j) {
      if (Mode == Sums::kReplace && i == 0) {
        sums[j] = {};
      }
      mma<T>(sums[j], a[i], right(kBlock * i, kBlock * j));
    }
  }
}

template <Sums Mode, class T, int Rows, int Columns, int Blocks, int Steps>
__device__ inline void start_abt(Accumulator (&sums)[Blocks], Fragment (&a)[Steps],
                                 const Tile<T, Rows, Columns>& b, int row = 0, int column = 0) {
  multiply_blocks<Mode, T>(
      sums, a, [&](int i, int j) { return load_right_transposed(b, row + j, column + i); });
}

template <Sums Mode, class T, int Columns, int Inner>
__device__ inline void start_abt(Accumulator (&sums)[Columns / kBlock],
                                 const Tile<T, kWarpgroupRows, Inner>& a,
                                 const Tile<T, Columns, Inner>& b) {
  const int row = static_cast<int>(threadIdx.x / kWarpThreads % kWarpgroupWarps) * kBlock;
#pragma unroll
  for (int column = 0; column < Inner; column += kBlock) {
    Fragment block[1] = {load_block(a, row, column)};
    if (column == 0) {
      start_abt<Mode>(sums, block, b);
    } else {
      start_abt<Sums::kAdd>(sums, block, b, 0, column);
    }
  }
}

template <Sums Mode, class T, int Rows, int Columns, int Blocks, int Steps>
__device__ inline void start_ab(Accumulator (&sums)[Blocks], Fragment (&a)[Steps],
                                const Tile<T, Rows, Columns>& b, int row = 0, int column = 0) {
  multiply_blocks<Mode, T>(sums, a,
                           [&](int i, int j) { return load_right(b, row + i, column + j); });
}

template <class T, int Rows, int Steps>
__device__ inline void start_ab(ExtendedSums& sums, Fragment (&a)[Steps],
                                const Tile<T, Rows, 64>& b, const ExtraColumn<T, Rows>& extra,
                                int row = 0) {
  start_ab<Sums::kAdd>(sums.values, a, b, row);
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
    const int first = row + kBlock * i;
    mma_half<T>(sums.totals, a[i], extra.pair(first + column_of(0)),
                extra.pair(first + column_of(4)));
  }
}

}  // namespace longwave::device
