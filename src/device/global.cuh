// Token-major tensors in global memory, and the way of fragments to and from there.
#pragma once

#include <cstdint>

#include "common/strided.h"
#include "device/fragment.cuh"
#include "device/mma.cuh"

namespace longwave::device {

/// Writes those of the warp's 16 rows, and of their columns, that exist.
template <class T, int Blocks>
__device__ inline void store_rows(const Fragment (&blocks)[Blocks], T* first_row,
                                  std::int64_t row_stride, int rows, int columns) {
  const bool whole = columns == kBlock * Blocks;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (row_of(2 * half) >= rows) {
      continue;
    }
    T* row = first_row + row_of(2 * half) * row_stride + column_of(0);
    const auto pair = [&](int i) { return blocks[i / 2].pairs[i % 2 * 2 + half]; };
    if (whole) {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        *reinterpret_cast<Pair*>(row + 8 * i) = pair(i);
      }
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      const int offset = i / 2 * 8 + i % 2;
      if (offset < columns - column_of(0)) {
        const auto both = as_vector<T>(pair(i / 2));
        row[offset] = i % 2 == 0 ? both.x : both.y;
      }
    }
  }
}

/// Rounds them first.
template <class T, int Blocks>
__device__ inline void store_rows(const Accumulator (&blocks)[Blocks], T* first_row,
                                  std::int64_t row_stride, int rows, int columns) {
  Fragment rounded[Blocks];
  round_to<T>(rounded, blocks);
  store_rows(rounded, first_row, row_stride, rows, columns);
}

/// The same, but whole rows go 16 bytes a lane, by way of `staging`.
template <class T, int Blocks>
__device__ inline void store_rows(const Accumulator (&blocks)[Blocks],
                                  Tile<T, kBlock, kBlock * Blocks>& staging, T* first_row,
                                  std::int64_t row_stride, int rows, int columns) {
  if (columns < kBlock * Blocks) {
    store_rows(blocks, first_row, row_stride, rows, columns);
    return;
  }
  constexpr int kLanesPerRow = 2 * Blocks;
#pragma unroll
  for (int i = 0; i < Blocks; ++i) {
    store_block(staging, 0, kBlock * i, round_to<T>(blocks[i]));
  }
  __syncwarp();
  const int column = lane_index() % kLanesPerRow * 8;
  const auto row = [](int i) { return (i * kWarpThreads + lane_index()) / kLanesPerRow; };
  uint4 lines[Blocks];
#pragma unroll
  for (int i = 0; i < Blocks; ++i) {
    lines[i] = load_eight(staging.address(row(i), column));
  }
#pragma unroll
  for (int i = 0; i < Blocks; ++i) {
    if (row(i) < rows) {
      *reinterpret_cast<uint4*>(first_row + row(i) * row_stride + column) = lines[i];
    }
  }
  __syncwarp();
}

/// Eight adjacent elements at an address aligned to 16 bytes. Only `count` exist; the rest are
/// zero.
template <class T>
__device__ inline Accumulator load_up_to_eight(const T* from, int count) {
  if (count < 8) {
    return generate([&](int i) { return i < count ? static_cast<float>(from[i]) : 0; });
  }
  const uint4 x = *reinterpret_cast<const uint4*>(from);
  return widen<T>({x.x, x.y, x.z, x.w});
}

template <class T>
__device__ inline void store_up_to_eight(T* to, int count, const Accumulator& eight) {
  if (count >= 8) {
    const Fragment x = round_to<T>(eight);
    *reinterpret_cast<uint4*>(to) = {x.pairs[0], x.pairs[1], x.pairs[2], x.pairs[3]};
    return;
  }
#pragma unroll
  for (int i = 0; i < 7; ++i) {
    if (i < count) {
      to[i] = static_cast<T>(eight[i]);
    }
  }
}

/// Four floats of each lane: the unit in which a warp parks registers for another block to take up.
struct ParkedQuad {
  float4 lanes[kWarpThreads];

  __device__ void store(float4 x) { lanes[lane_index()] = x; }
  [[nodiscard]] __device__ float4 load() const { return lanes[lane_index()]; }
};

struct ParkedBlock {
  ParkedQuad halves[2];

  __device__ void store(const Accumulator& block) {
    halves[0].store({block.x[0], block.x[1], block.x[2], block.x[3]});
    halves[1].store({block.x[4], block.x[5], block.x[6], block.x[7]});
  }
  [[nodiscard]] __device__ Accumulator load() const {
    const float4 a = halves[0].load();
    const float4 b = halves[1].load();
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }
};

}  // namespace longwave::device
