// A warpgroup's asynchronous products, of 64 rows each.
//
// Each function starts one product and commits it as a group. Until `wait_for_products` has covered
// that group, its sums and its register operand may not be touched.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "device/fragment.cuh"
#include "device/tile.cuh"

namespace longwave::device {

inline constexpr int kWarpgroupRows = 64;

/// Whether a product replaces the sums or adds to them.
enum class Sums : std::uint8_t { kReplace, kAdd };

namespace wgmma {

using Major = cute::SM90::GMMA::Major;

template <class T>
using Element = std::conditional_t<kIsFloat16<T>, cute::half_t, cute::bfloat16_t>;

template <int Columns>
using Shape = cute::tuple<cute::Int<kWarpgroupRows>, cute::Int<Columns>, cute::Int<kBlock>>;

template <class T, int Columns, Major RightMajor>
using FromRegisters =
    decltype(cute::SM90::GMMA::rs_op_selector<Element<T>, Element<T>, float, Shape<Columns>,
                                              Major::K, RightMajor>());

template <class T, int Columns>
using FromShared =
    decltype(cute::SM90::GMMA::ss_op_selector<Element<T>, Element<T>, float, Shape<Columns>>());

/// Describes the part of `tile` from (row, column) on; both are multiples of 16.
template <class T, int Rows, int Columns>
__device__ inline std::uint64_t describe(const Tile<T, Rows, Columns>& tile, int row, int column) {
  static_assert(Columns % 64 == 0);
  // Addresses and strides count 16 bytes.
  constexpr std::uint32_t kPanelStride = Rows * 8;
  constexpr std::uint64_t kEightRowStride = 64;
  constexpr std::uint64_t kSwizzle128 = 1;
  const std::uint32_t start = shared_address(&tile) % (1 << 18) / 16 + (kPanelStride << 16);
  const std::uint32_t offset = column / 64 * kPanelStride + row * 8 + column % 64 / 8;
  return kSwizzle128 << 62 | kEightRowStride << 32 | (start + offset);
}

template <class Instruction, int Blocks, class... Operands>
__device__ inline void issue(Accumulator (&sums)[Blocks], bool add, Operands... operands) {
  using cute::SM90::GMMA::ScaleOut;
  [&]<int... I>(std::integer_sequence<int, I...>) {
    Instruction::fma(operands..., sums[I / 8].x[I % 8]..., add ? ScaleOut::One : ScaleOut::Zero);
  }(std::make_integer_sequence<int, 8 * Blocks>{});
}

/// Keeps the compiler from moving accesses to these registers across this point.
template <int Blocks>
__device__ inline void pin(Accumulator (&blocks)[Blocks]) {
#pragma unroll
  for (int i = 0; i < 8 * Blocks; ++i) {
    asm volatile("" : "+f"(blocks[i / 8].x[i % 8])::"memory");
  }
}

template <int Blocks>
__device__ inline void pin(Fragment (&blocks)[Blocks]) {
#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i) {
    asm volatile("" : "+r"(blocks[i / 4].pairs[i % 4])::"memory");
  }
}

/// Runs `step(i, add)` for each 16 of the inner dimension, as one group.
template <Sums Mode, int Steps, int Blocks, class Step>
__device__ inline void product(Accumulator (&sums)[Blocks], Step step) {
  if constexpr (Mode == Sums::kAdd) {
    pin(sums);
  }
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
    step(i, Mode == Sums::kAdd || i > 0);
  }
  cute::warpgroup_commit_batch();
}

}  // namespace wgmma

/// sums (+)= a b^T, with the columns of `b` from `first_column` on
template <Sums Mode, class T, int Columns, int Inner, int Steps>
__device__ inline void start_abt(Accumulator (&sums)[Columns / kBlock], Fragment (&a)[Steps],
                                 const Tile<T, Columns, Inner>& b, int first_column = 0) {
  wgmma::pin(a);
  wgmma::product<Mode, Steps>(sums, [&](int i, bool add) {
    const Pair* f = a[i].pairs;
    wgmma::issue<wgmma::FromRegisters<T, Columns, wgmma::Major::K>>(
        sums, add, f[0], f[1], f[2], f[3], wgmma::describe(b, 0, first_column + kBlock * i));
  });
}

/// sums (+)= a b^T
template <Sums Mode, class T, int Columns, int Inner>
__device__ inline void start_abt(Accumulator (&sums)[Columns / kBlock],
                                 const Tile<T, kWarpgroupRows, Inner>& a,
                                 const Tile<T, Columns, Inner>& b) {
  wgmma::product<Mode, Inner / kBlock>(sums, [&](int i, bool add) {
    wgmma::issue<wgmma::FromShared<T, Columns>>(sums, add, wgmma::describe(a, 0, kBlock * i),
                                                wgmma::describe(b, 0, kBlock * i));
  });
}

/// sums (+)= a b
template <Sums Mode, class T, int Inner, int Columns>
__device__ inline void start_ab(Accumulator (&sums)[Columns / kBlock],
                                Fragment (&a)[Inner / kBlock], const Tile<T, Inner, Columns>& b) {
  wgmma::pin(a);
  wgmma::product<Mode, Inner / kBlock>(sums, [&](int i, bool add) {
    const Pair* f = a[i].pairs;
    wgmma::issue<wgmma::FromRegisters<T, Columns, wgmma::Major::MN>>(
        sums, add, f[0], f[1], f[2], f[3], wgmma::describe(b, kBlock * i, 0));
  });
}

/// Waits for all but the latest `Pending` products. `finished` are the sums that this frees.
template <int Pending, class... Finished>
__device__ inline void wait_for_products(Finished&... finished) {
  cute::warpgroup_wait<Pending>();
  (wgmma::pin(finished), ...);
}

/// Writes the transpose of `f` to the block of `tile` that starts at (row, column).
template <class AnyTile>
__device__ inline void store_transposed(AnyTile& tile, int row, int column, const Fragment& f) {
  const int lane = lane_index();
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(f.pairs[0]),
      "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3]),
      "r"(tile.address(row, column, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8))
      : "memory");
}

}  // namespace longwave::device
