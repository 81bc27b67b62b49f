// Hands work items to the roles of kernel.cuh.
//
// A block of most passes has one. A persistent block takes the next of the varlen table from a
// global counter once it has issued the keys of the last, so that the next keys and WY transform
// overlap the store and the load of the states.
#pragma once

#include "comba/chunk/sm90/traits.cuh"

namespace longwave::comba::sm90 {

/// One thread's work. After the last work item, it publishes an empty one.
template <class C>
__device__ void publish_work_item(const ChunkParams& params, SharedStorage<C>& shared,
                                  unsigned turn) {
  static_assert(C::kWyGroups > 0, "these work items point to no prepared WY transform");
  const SegmentStates& states = params.states;
  WorkItem& work = shared.work[shared.pipe_work.stage(turn)];
  shared.pipe_work.producer_acquire(turn);
  work.begin = turn == 0 ? 0 : shared.work[shared.pipe_work.stage(turn - 1)].end();
  work.turn = turn;
  // Only the entries after splits can be empty ahead of others.
  int index = 0;
  do {
    const unsigned block = atomicAdd(states.next_work_item, 1);
    index = static_cast<int>(block / params.slices / states.heads);
    work.segment = index < states.count ? states.table[index] : Segment{};
    work.head = static_cast<int>(block / params.slices % states.heads);
    work.first_column = static_cast<int>(block % params.slices) * C::kColumns;
  } while (work.segment.sequence < 0 && index < states.segments.splits());
  work.reversed = false;
  shared.pipe_work.producer_commit(turn);
}

/// For the state warpgroups, at the last chunk of `work`. Brings the next initial state to L2,
/// which could not keep it from much earlier. Returns whether the pipelines carry another chunk.
template <class C>
__device__ bool prepare_successor(const ChunkParams& params, SharedStorage<C>& shared,
                                  const WorkItem& work) {
  if constexpr (C::Pass::kPersistent) {
    shared.pipe_work.consumer_wait(work.turn + 1);
    const WorkItem& next = shared.work[shared.pipe_work.stage(work.turn + 1)];
    const Segment& segment = next.segment;
    const States& initial = params.states.initial;
    if (threadIdx.x + 1 == C::kThreads && initial.dense_bytes > 0 && segment.sequence >= 0 &&
        segment.reads_slot && segment.from_split < 0 && next.first_column == 0) {
      bulk_prefetch(initial(segment.slot, next.head).data, initial.dense_bytes);
    }
    return uniform<typename C::Pass>(segment.span.length) > 0;
  } else {
    return false;
  }
}

/// Calls `run(work item)` for each of the block's. Whole warps call it, and all of them do.
/// `only` is that of a block that is not persistent.
template <class C, class Run>
__device__ __forceinline__ void for_each_work_item(const ChunkParams& params,
                                                   SharedStorage<C>& shared, const WorkItem& only,
                                                   bool publishes, Run run) {
  if constexpr (C::Pass::kPersistent) {
#pragma unroll 1
    for (unsigned turn = 0;; ++turn) {
      if (publishes && elect_one()) {
        publish_work_item(params, shared, turn);
      }
      __syncwarp();
      shared.pipe_work.consumer_wait(turn);
      // It stays in shared memory, as no role has registers to spare.
      const WorkItem& work = shared.work[shared.pipe_work.stage(turn)];
      if (uniform<typename C::Pass>(work.segment.sequence) < 0) {
        return;
      }
      run(work);
      shared.pipe_work.consumer_release(turn);
    }
  } else {
    run(only);
  }
}

}  // namespace longwave::comba::sm90
