// The hand-over of the WY transform from a prepare pass to a pass without WY warpgroups. Both are
// the kernel of kernel.cuh. The prepare blocks of a segment and head take its chunks in turn.
//
// Where the two passes run side by side, each prepare block has a `Progress` in global memory. The
// consumer is launched by PDL, so every block that it waits for has started. A prepare block waits
// only for a consumer that has started too, so the two cannot deadlock, whatever else runs.
#pragma once

#include <cuda/atomic>

#include "comba/chunk/sm90/traits.cuh"

namespace longwave::comba::sm90 {

using Counter = cuda::atomic_ref<unsigned, cuda::thread_scope_device>;

/// A block's steps end here.
template <class C>
__device__ unsigned end_step(const ChunkParams& params, const WorkItem& work) {
  return C::kIsPrepare
             ? (work.chunks() + params.slices - 1 - blockIdx.x % params.slices) / params.slices
             : work.end();
}

/// The step of the work item that a block's own step stands for.
template <class C>
__device__ unsigned work_step(const ChunkParams& params, unsigned step) {
  return C::kIsPrepare ? step * params.slices + blockIdx.x % params.slices : step;
}

/// The whole block calls it, before it lets the consumer start, which reads the counters
/// without a `pdl_wait`.
__device__ inline void reset_progress(Progress& progress) {
  if (threadIdx.x == 0) {
    progress.stored = progress.wanted = 0;
    __threadfence();
  }
  __syncthreads();
}

/// Holds a prepare block back, so that the consumer finds the keys and the result still in L2.
class Throttle {
 public:
  __device__ void wait(const ChunkParams& params, unsigned step) {
    while (params.progress != nullptr && step >= allowed_) {
      const unsigned wanted =
          Counter(params.progress[blockIdx.x].wanted).load(cuda::memory_order_relaxed);
      allowed_ = (wanted == 0 ? step : wanted) + params.prepare_lead / params.slices;
      if (step >= allowed_) {
        __nanosleep(200);
      }
    }
  }

 private:
  unsigned allowed_ = 0;
};

/// In a prepare pass, this is the consumer of pipe_wy.
template <class C>
__device__ void store_prepared(const ChunkParams& params, SharedStorage<C>& shared,
                               const WorkItem& work) {
  const unsigned end = end_step<C>(params, work);
#pragma unroll 1
  for (unsigned step = 0; step < end; ++step) {
    const unsigned stage = shared.pipe_wy.stage(step);
    PreparedWy& prepared = work.prepared[work.chunk_at(work_step<C>(params, step))];
    shared.pipe_wy.consumer_wait(step);
    bulk_store(&prepared.wy, used_tiles<C>(shared.wy[stage]));
    bulk_store(&prepared.factors, shared.factors[stage]);
    bulk_store_wait();
    shared.pipe_wy.consumer_release(step);
    if (params.progress != nullptr) {
      // A head's only prepare block has half the time for a step, and so announces it one later.
      const bool waits = params.slices > 1 || step + 1 == end;
      waits ? bulk_store_wait_until_written<0>() : bulk_store_wait_until_written<1>();
      Counter(params.progress[blockIdx.x].stored).store(step + waits, cuda::memory_order_release);
    }
  }
}

__device__ inline Progress* progress_of_head(const ChunkParams& params) {
  return params.progress + blockIdx.x / params.slices * params.prepare_slices;
}

/// A whole warp's work, a lane for each prepare block. It commits a step of pipe_stored once that
/// chunk is in global memory. Under load a poll takes longer than a chunk, so the thread that loads
/// must not be the one that polls.
template <class C>
__device__ void poll_prepared(const ChunkParams& params, SharedStorage<C>& shared,
                              const WorkItem& work) {
  const unsigned block = lane_index() % params.prepare_slices;
  const Counter stored(progress_of_head(params)[block].stored);
#pragma unroll 1
  for (unsigned step = 0; step < work.chunks();) {
    const unsigned missing = __reduce_min_sync(
        kAllLanes, stored.load(cuda::memory_order_acquire) * params.prepare_slices + block);
    fence_proxy_async_global();
#pragma unroll 1
    for (; step < missing; ++step) {
      shared.pipe_stored.producer_acquire(step);
      shared.pipe_stored.producer_commit(step);
    }
  }
}

/// After a prepare pass, this is the producer of pipe_wy.
template <class C>
__device__ void load_prepared(const ChunkParams& params, SharedStorage<C>& shared,
                              const WorkItem& work) {
  const unsigned blocks = params.prepare_slices;
#pragma unroll 1
  for (unsigned step = 0; step < work.chunks(); ++step) {
    if (C::Pass::kPrepared && params.progress != nullptr) {
      if (work.first_column == 0) {
        Counter(progress_of_head(params)[step % blocks].wanted)
            .store(step / blocks + 1, cuda::memory_order_relaxed);
      }
      shared.pipe_stored.consumer_wait(step);
      shared.pipe_stored.consumer_release(step);
    }
    auto& tiles = used_tiles<C>(shared.wy[shared.pipe_wy.stage(step)]);
    MBarrier& full = shared.pipe_wy.full(step);
    const PreparedWy& prepared = work.prepared[work.chunk_at(step)];
    bulk_prefetch(&prepared, C::kQueries ? sizeof(prepared) : sizeof(tiles));
    shared.pipe_wy.producer_acquire(step);
    arrive_and_expect_tx(full, sizeof(tiles) + sizeof(StateFactors));
    bulk_load(shared.factors[shared.pipe_wy.stage(step)], &prepared.factors, full);
    bulk_load(tiles, &prepared.wy, full);
  }
}

}  // namespace longwave::comba::sm90
