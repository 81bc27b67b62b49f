// The producer on Hopper: TMA loads through the frame table, for the forward and backward kernels.
#pragma once

#include "common/views.h"
#include "device/sm90/pipeline.cuh"
#include "device/sm90/tma.cuh"
#include "runtime/tensor_map.h"
#include "video/attention/work.cuh"

namespace longwave::video::sm90 {

/// A tensor map cannot have a zero extent. An empty tensor is never read, so it gets a null map.
inline CUtensorMap map_of(const TensorView& view, int tile_tokens) {
  return is_empty(view) ? CUtensorMap{} : make_tile_map(view, tile_tokens);
}

/// The tensor maps of K, or of V.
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

template <class Traits, class SharedStorage>
__device__ void init_pipelines(SharedStorage& shared) {
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(1, Traits::kWarps * kWarpThreads);
    shared.k_pipeline.init(1, Traits::kWarps * kWarpThreads);
    shared.v_pipeline.init(1, Traits::kWarps * kWarpThreads);
    fence_proxy_async(Sm90{});
  }
  __syncthreads();
}

/// The producer's mainloop in the forward and dQ kernels, run by one thread. For each work item of
/// the tile scheduler it loads the queries and then each tile of K and V. An empty work item tells
/// the consumers to exit. `shared` has `work[2]`, the three pipelines, and the stages `k`,
/// `key_info` and `v`.
template <class Traits, class Params, class SharedStorage, class LoadQueries>
__device__ void producer_mainloop(const Params& params, SharedStorage& shared, int tile_keys,
                                  LoadQueries load_queries) {
  TileScheduler scheduler = make_tile_scheduler(params.problem.schedule);
  unsigned iteration = 0;
  for (unsigned work_index = 0;; ++work_index) {
    const WorkItem item = scheduler.next();
    shared.q_pipeline.producer_acquire(work_index);
    if (item.key_tiles == 0) {
      shared.work[work_index % 2].item = item;
      shared.q_pipeline.producer_commit(work_index);
      return;
    }
    const QueryWork work = QueryWork::of(params.problem.schedule, item, Traits::kQueries);
    shared.work[work_index % 2] = work;
    load_queries(work, shared.q_pipeline.full(work_index));
#pragma unroll 1
    for (int i = 0; i < item.key_tiles; ++i, ++iteration) {
      const KeyLocation location = work.keys(params.problem, i, tile_keys);
      shared.k_pipeline.producer_acquire(iteration);
      shared.key_info[shared.k_pipeline.stage(iteration)] = location.tile;
      arrive_and_expect_tx(shared.k_pipeline.full(iteration), sizeof(shared.k[0]));
      params.k.load(shared.k[shared.k_pipeline.stage(iteration)], location.cached, location.origin,
                    shared.k_pipeline.full(iteration));
      shared.v_pipeline.producer_acquire(iteration);
      arrive_and_expect_tx(shared.v_pipeline.full(iteration), sizeof(shared.v[0]));
      params.v.load(shared.v[shared.v_pipeline.stage(iteration)], location.cached, location.origin,
                    shared.v_pipeline.full(iteration));
    }
  }
}

}  // namespace longwave::video::sm90
