// Tiles moved by the tensor memory accelerator, through the maps of runtime/tensor_map.h.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "device/sm90/pipeline.cuh"
#include "device/tile.cuh"

namespace longwave::device {

/// A tile's first element in a tensor ([outer,] batch, token, head, column).
struct TileOrigin {
  int outer = 0;
  int batch = 0;
  int token = 0;
  int head = 0;
  int column = 0;
};

/// Starts a load that counts sizeof(tile) bytes on `barrier`. What lies outside the tensor is zero.
template <class AnyTile>
__device__ inline void load_tile(AnyTile& tile, const CUtensorMap& map, const TileOrigin& at,
                                 Barrier& barrier) {
#pragma unroll
  for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
    const std::int32_t origin[] = {at.column + 64 * panel, at.head, at.token, at.batch, at.outer};
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                    tile.panels[panel], &map, origin, &barrier.state);
  }
}

/// Writes the part of `tile` that lies inside the tensor, and returns when the tile may be reused.
template <class AnyTile>
__device__ inline void store_tile(const AnyTile& tile, const CUtensorMap& map,
                                  const TileOrigin& at) {
#pragma unroll
  for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
    const std::int32_t origin[] = {at.column + 64 * panel, at.head, at.token, at.batch, at.outer};
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, origin,
                                    tile.panels[panel]);
  }
  cuda::ptx::cp_async_bulk_commit_group();
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

}  // namespace longwave::device
