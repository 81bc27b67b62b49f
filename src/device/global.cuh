// Token-major tensors in global memory, and the way of fragments to and from there.
#pragma once

#include <cstdint>

#include "device/fragment.cuh"
#include "device/strided.h"

namespace longwave::device {

/// Rounds the warp's 16 rows and writes those of them, and of their columns, that exist.
template <class T, int Blocks>
__device__ inline void store_rows(const Accumulator (&blocks)[Blocks], T* first_row,
                                  std::int64_t row_stride, int rows, int columns) {
  const bool whole = columns == kBlock * Blocks;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (row_of(2 * half) >= rows) {
      continue;
    }
    T* row = first_row + row_of(2 * half) * row_stride + column_of(0);
    Pair pairs[2 * Blocks];
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      const float* x = blocks[i / 2].x + 4 * (i % 2) + 2 * half;
      pairs[i] = pack<T>(x[0], x[1]);
    }
    if (whole) {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        *reinterpret_cast<Pair*>(row + 8 * i) = pairs[i];
      }
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      const int offset = i / 2 * 8 + i % 2;
      if (offset < columns - column_of(0)) {
        row[offset] = i % 2 == 0 ? as_vector<T>(pairs[i / 2]).x : as_vector<T>(pairs[i / 2]).y;
      }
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
