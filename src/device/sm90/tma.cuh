// Tiles moved by TMA, through the maps of runtime/tensor_map.h.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "common/sequences.h"
#include "device/sm90/pipeline.cuh"
#include "device/tile.cuh"

namespace longwave::inline sm90 {

/// The origin, in a varlen map, of a tile that has only the `count` tokens from `first` on.
__device__ inline TileOrigin varlen_origin(int first, int count, int head, int column) {
  return {kMaxTokens, first + count, kMaxTokens - count, head, column};
}

/// The origin of `tokens`, in the kind of map that these sequences have.
__device__ inline TileOrigin tile_origin(const Sequences& sequences, const Span& tokens, int head,
                                         int column) {
  if (sequences.packed()) {
    return varlen_origin(tokens.first, tokens.length, head, column);
  }
  return {.batch = tokens.batch, .token = tokens.first, .head = head, .column = column};
}

/// Starts a load that counts sizeof(tile) bytes on `barrier`. What lies outside the tensor is zero.
template <class AnyTile>
__device__ inline void tma_load(AnyTile& tile, const CUtensorMap& map, const TileOrigin& at,
                                MBarrier& barrier) {
#pragma unroll
  for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
    const std::int32_t origin[] = {at.column + 64 * panel, at.head, at.token, at.batch, at.outer};
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                    tile.panels[panel], &map, origin, &barrier.state);
  }
}

/// Brings what `tma_load` would read as far as L2.
template <class AnyTile>
__device__ inline void tma_prefetch(const AnyTile& /*tile*/, const CUtensorMap& map,
                                    const TileOrigin& at) {
#pragma unroll
  for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
        "r"(at.column + 64 * panel), "r"(at.head), "r"(at.token), "r"(at.batch), "r"(at.outer));
  }
}

/// Returns when this thread's stores have read all that they need from shared memory.
__device__ inline void bulk_store_wait() {
  cuda::ptx::cp_async_bulk_commit_group();
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

/// After `bulk_store_wait`: returns when all but the last `Pending` groups of stores are written,
/// and ordered before this thread's later ordinary accesses.
template <int Pending>
__device__ inline void bulk_store_wait_until_written() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<Pending>{});
  fence_proxy_async_global();
}

/// Starts to write the part of `tile` that lies inside the tensor.
template <class AnyTile>
__device__ inline void tma_start_store(const AnyTile& tile, const CUtensorMap& map,
                                       const TileOrigin& at) {
#pragma unroll
  for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
    const std::int32_t origin[] = {at.column + 64 * panel, at.head, at.token, at.batch, at.outer};
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, origin,
                                    tile.panels[panel]);
  }
}

/// The same, but returns when the tile may be reused.
template <class AnyTile>
__device__ inline void tma_store(const AnyTile& tile, const CUtensorMap& map,
                                 const TileOrigin& at) {
  tma_start_store(tile, map, at);
  bulk_store_wait();
}

// The same for plain objects, aligned to 16 bytes.

__device__ inline void bulk_load(void* to, const void* from, std::uint32_t bytes,
                                 MBarrier& barrier) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, to, from, bytes,
                           &barrier.state);
}

template <class Object>
__device__ inline void bulk_load(Object& to, const void* from, MBarrier& barrier) {
  bulk_load(&to, from, sizeof(Object), barrier);
}

/// Both arguments are multiples of 16.
__device__ inline void bulk_prefetch(const void* data, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

template <class Object>
__device__ inline void bulk_store(void* to, const Object& from) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, to, &from,
                           sizeof(Object));
}

}  // namespace longwave::inline sm90
