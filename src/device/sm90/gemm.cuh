// A warpgroup's asynchronous products, of 64 rows each.
//
// Each function starts one product and commits it as a group. Until `wait_for_products` has covered
// that group, its sums and its register operand may not be touched.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "device/mma.cuh"
#include "device/sm90/pipeline.cuh"

namespace longwave::device {

/// One more column for a right operand: eight copies of it, as the start of a further panel. It
/// must lie after that operand in shared memory.
template <class T, int Rows>
struct ExtraColumn {
  Tile<T, Rows, 64> panel;

  __device__ void set(int row, float x) {
    const Pair pair = pack<T>(x, x);
    store_eight(panel.address(row, 0), {pair, pair, pair, pair});
  }
};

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

/// Describes the part of `tile` from (row, column) on; both are multiples of 16. Addresses and
/// strides count 16 bytes.
template <class AnyTile>
__device__ inline std::uint64_t describe(const AnyTile& tile, int row, int column,
                                         std::uint32_t panel_stride = sizeof(AnyTile::panels[0]) /
                                                                      16) {
  constexpr int kWidth = AnyTile::kPanelColumns;
  constexpr std::uint64_t kEightRowStride = kWidth;
  constexpr std::uint64_t kSwizzle = kWidth == 64 ? 1 : kWidth == 32 ? 2 : 3;
  const std::uint32_t start = shared_address(&tile) % (1 << 18) / 16 + (panel_stride << 16);
  const std::uint32_t offset =
      column / kWidth * panel_stride + row * (kWidth / 8) + column % kWidth / 8;
  return kSwizzle << 62 | kEightRowStride << 32 | (start + offset);
}

/// The registers of some sums, in the order of the instruction's operands.
template <int Blocks>
__device__ inline float& element(Accumulator (&sums)[Blocks], int i) {
  return sums[i / 8].x[i % 8];
}

__device__ inline float& element(ExtendedSums& sums, int i) {
  return i < 32 ? element(sums.values, i) : sums.totals[i - 32];
}

template <class AnySums>
inline constexpr int kElements = sizeof(AnySums) / sizeof(float);  // NOLINT(*-sizeof-expression)

template <class Instruction, class AnySums, class... Operands>
__device__ inline void issue(AnySums& sums, bool add, Operands... operands) {
  using cute::SM90::GMMA::ScaleOut;
  [&]<int... I>(std::integer_sequence<int, I...>) {
    Instruction::fma(operands..., element(sums, I)..., add ? ScaleOut::One : ScaleOut::Zero);
  }(std::make_integer_sequence<int, kElements<AnySums>>{});
}

/// Keeps the compiler from moving accesses to these registers across this point.
template <class AnySums>
__device__ inline void pin(AnySums& sums) {
#pragma unroll
  for (int i = 0; i < kElements<AnySums>; ++i) {
    asm volatile("" : "+f"(element(sums, i))::"memory");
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
template <Sums Mode, int Steps, class AnySums, class Step>
__device__ inline void product(AnySums& sums, Step step) {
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

/// sums (+)= a times the operand that `right(first of the inner dimension)` describes
template <Sums Mode, class T, Major RightMajor, class AnySums, int Steps, class Right>
__device__ inline void from_registers(AnySums& sums, Fragment (&a)[Steps], Right right) {
  pin(a);
  product<Mode, Steps>(sums, [&](int i, bool add) {
    const Pair* f = a[i].pairs;
    issue<FromRegisters<T, 2 * kElements<AnySums>, RightMajor>>(sums, add, f[0], f[1], f[2], f[3],
                                                                right(kBlock * i));
  });
}

}  // namespace wgmma

/// sums (+)= a b^T, with the part of `b` from (row, column) on
template <Sums Mode, class T, int Rows, int Columns, int Blocks, int Steps>
__device__ inline void start_abt(Accumulator (&sums)[Blocks], Fragment (&a)[Steps],
                                 const Tile<T, Rows, Columns>& b, int row = 0, int column = 0) {
  wgmma::from_registers<Mode, T, wgmma::Major::K>(
      sums, a, [&](int i) { return wgmma::describe(b, row, column + i); });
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

/// sums (+)= a b, with the part of `b` from (row, column) on
template <Sums Mode, class T, int Rows, int Columns, int Blocks, int Steps>
__device__ inline void start_ab(Accumulator (&sums)[Blocks], Fragment (&a)[Steps],
                                const Tile<T, Rows, Columns>& b, int row = 0, int column = 0) {
  wgmma::from_registers<Mode, T, wgmma::Major::MN>(
      sums, a, [&](int i) { return wgmma::describe(b, row + i, column); });
}

/// sums += a (b, extra), with their rows from `row` on
template <class T, int Rows, int Steps>
__device__ inline void start_ab(ExtendedSums& sums, Fragment (&a)[Steps],
                                const Tile<T, Rows, 64>& b, const ExtraColumn<T, Rows>& extra,
                                int row = 0) {
  const std::uint32_t distance = (shared_address(&extra) - shared_address(&b)) / 16;
  wgmma::from_registers<Sums::kAdd, T, wgmma::Major::MN>(
      sums, a, [&](int i) { return wgmma::describe(b, row + i, 0, distance); });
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
