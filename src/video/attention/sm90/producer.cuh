// How both passes load keys and values on Hopper.
#pragma once

#include "common/views.h"
#include "device/products.cuh"
#include "device/sm90/tma.cuh"
#include "runtime/tensor_map.h"
#include "video/attention/work.cuh"

namespace longwave::video::sm90 {

/// No kernel reads an empty tensor, and a map cannot describe one.
inline CUtensorMap map_of(const TensorView& view, int tile_tokens) {
  return is_empty(view) ? CUtensorMap{} : make_tile_map(view, tile_tokens);
}

/// Keys, or values.
struct KeyMaps {
  CUtensorMap chunk;
  CUtensorMap cache;
  bool pooled;  ///< one pool serves all requests

  KeyMaps(const TensorView& of_chunk, const TensorView& pools, int tile_tokens)
      : chunk(map_of(of_chunk, tile_tokens)),
        cache(map_of(pools, tile_tokens)),
        pooled(pools.shape[0] == 1) {}

  template <class AnyTile>
  __device__ void load(AnyTile& tile, bool cached, TileOrigin origin, MBarrier& barrier) const {
    origin.outer = pooled ? 0 : origin.outer;
    tma_load(tile, cached ? cache : chunk, origin, barrier);
  }
};

template <class C, class Shared>
__device__ void set_up_rings(Shared& shared) {
  if (threadIdx.x == 0) {
    shared.queries.init(1, C::kWarps * kWarpThreads);
    shared.keys.init(1, C::kWarps * kWarpThreads);
    shared.values.init(1, C::kWarps * kWarpThreads);
    fence_proxy_async(Arch{});
  }
  __syncthreads();
}

/// The loading thread of a block that holds queries. `shared` has two tasks, the rings `queries`,
/// `keys` and `values`, and the slots `k`, `key_tiles` and `v` of the last two.
template <class C, class Params, class Shared, class LoadQueries>
__device__ void load_tasks(const Params& params, Shared& shared, int tile_keys,
                           LoadQueries load_queries) {
  PieceWalk walk = pieces_of_block(params.problem.plan);
  unsigned use = 0;
  for (unsigned round = 0;; ++round) {
    const Piece piece = walk.next();
    shared.queries.producer_acquire(round);
    if (piece.tiles == 0) {
      shared.tasks[round % 2].piece = piece;
      shared.queries.producer_commit(round);
      return;
    }
    const Task task = Task::of(params.problem.plan, piece, C::kQueries);
    shared.tasks[round % 2] = task;
    load_queries(task, shared.queries.full(round));
#pragma unroll 1
    for (int i = 0; i < piece.tiles; ++i, ++use) {
      const KeyPlace place = task.keys(params.problem, i, tile_keys);
      shared.keys.producer_acquire(use);
      shared.key_tiles[shared.keys.stage(use)] = place.tile;
      arrive_and_expect_tx(shared.keys.full(use), sizeof(shared.k[0]));
      params.k.load(shared.k[shared.keys.stage(use)], place.cached, place.origin,
                    shared.keys.full(use));
      shared.values.producer_acquire(use);
      arrive_and_expect_tx(shared.values.full(use), sizeof(shared.v[0]));
      params.v.load(shared.v[shared.values.stage(use)], place.cached, place.origin,
                    shared.values.full(use));
    }
  }
}

}  // namespace longwave::video::sm90
