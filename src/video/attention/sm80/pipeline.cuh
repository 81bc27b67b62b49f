// How the portable kernels load: all four warps copy, one tile ahead of the one that they use.
#pragma once

#include "device/cp_async.cuh"
#include "video/attention/work.cuh"

namespace longwave::video::sm80 {

/// `rows` of the tile exist.
template <class T, int Rows, int Columns>
__device__ void load(Tile<T, Rows, Columns>& tile, const Tokens& from, const TileOrigin& origin,
                     int rows, const Problem& problem) {
  cp_async<kWarpgroupThreads>(tile, from.at<T>(origin), from.token_stride(), rows, problem.head_dim,
                              static_cast<int>(threadIdx.x));
}

/// Keys, or values.
struct KeyTensors {
  Tokens chunk;
  Tokens cache;

  KeyTensors(const TensorView& of_chunk, const TensorView& pools) : chunk(of_chunk), cache(pools) {}
  __device__ const Tokens& operator[](bool cached) const { return cached ? cache : chunk; }
};

template <class T, int Rows, int HeadDim>
class Stages {
 public:
  Tile<T, Rows, HeadDim> k[2], v[2];  ///< or Q and dO, for a block that holds keys
  KeyTileInfo key_info[2];

  /// For the steps of a task in order, with a meeting of the block between them.
  template <class Params>
  __device__ void load_keys(const Params& params, const QueryWork& work, int step, int stage) {
    if (step % kLookAhead == 0) {
      look_up(params, work, step + static_cast<int>(threadIdx.x));
      __syncthreads();
    }
    const Source source = sources_[step % kLookAhead];
    const int thread = static_cast<int>(threadIdx.x);
    const int columns = params.problem.head_dim;
    cp_async<kWarpgroupThreads>(k[stage], source.k, source.k_stride, source.tile.keys, columns,
                                thread);
    cp_async<kWarpgroupThreads>(v[stage], source.v, source.v_stride, source.tile.keys, columns,
                                thread);
    if (thread == 0) {
      key_info[stage] = source.tile;
    }
  }

 private:
  /// Finding a tile costs a third as much as using it, so each lane of one warp finds another.
  static constexpr int kLookAhead = kWarpThreads;

  struct alignas(16) Source {
    const T* k;
    const T* v;
    std::int64_t k_stride;
    std::int64_t v_stride;
    KeyTileInfo tile;
  };

  template <class Params>
  __device__ void look_up(const Params& params, const QueryWork& work, int step) {
    if (threadIdx.x < kLookAhead && step < work.item.key_tiles) {
      const KeyLocation location = work.keys(params.problem, step, Rows);
      const Tokens& keys = params.k[location.cached];
      const Tokens& values = params.v[location.cached];
      sources_[threadIdx.x] = {keys.at<T>(location.origin), values.at<T>(location.origin),
                               keys.token_stride(), values.token_stride(), location.tile};
    }
  }

  Source sources_[kLookAhead];
};

/// The tasks of a block that holds queries. They stay in shared memory, because the products need
/// every register.
class PersistentLoop {
 public:
  template <class Run>
  __device__ __forceinline__ void for_each(const Schedule& schedule, int tile_queries, Run run) {
    if (threadIdx.x == 0) {
      scheduler_ = make_tile_scheduler(schedule);
    }
    for (;; __syncthreads()) {
      if (threadIdx.x == 0) {
        work_ = QueryWork::of(schedule, scheduler_.next(), tile_queries);
      }
      __syncthreads();
      if (work_.item.key_tiles == 0) {
        return;
      }
      run(work_);
    }
  }

 private:
  TileScheduler scheduler_;
  QueryWork work_;
};

/// Calls `start(step, slot)` and later `use(slot)` for each step. Copies started before this have
/// arrived at the first use, and on return no warp reads shared memory any more.
template <class Prefetch, class Compute>
__device__ __forceinline__ void pipelined_mainloop(int steps, Prefetch prefetch, Compute compute) {
#pragma unroll 1
  for (int step = 0; step <= steps; ++step) {
    if (step < steps) {
      prefetch(step, step % 2);
    }
    cp_async_commit();
    if (step > 0) {
      compute((step - 1) % 2);
    }
    cp_async_wait<0>();
    __syncthreads();
  }
}

}  // namespace longwave::video::sm80
