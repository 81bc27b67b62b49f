// Based as a group-parallel scan. With features f such that w_ij = f(q_i) . f(k_j),
//
//     o_i = f(q_i) M + sum over the chunk's j <= i of w_ij (v_j, 1),   M = sum of f(k_j) (v_j, 1)
//
// where M runs over all tokens before the chunk, and the last column is the denominator.
// summarise.cuh finds the M before each group. A replay takes it through the group's chunks.
//
// The backward pass does this in both directions at once, and replays three times: for d_q with M,
// and for d_k and d_v with the sums of f(q_i) times the gradients of numerator and denominator.
//
// Roles      Two warpgroups answer 64 rows each. The first has half as many of the chunk's tokens
//            to meet, and so also loads the chunks. A third holds M.
// Shared     Two chunks, the own rows and the rounded M: 86 KB, and 121 KB on Hopper.
// Barriers   chunk begins:   its data has arrived, and the buffers of the one before are free. Rows
//                            store their results after it, while M is being published.
//            first arrived:  stands in for that at the first chunk, where M loads before it waits.
//            history ready:  M before the chunk is published. Rows meet the chunk's own tokens
//                            first, which in the first chunk overlaps the wait for the scan.
//                            An mbarrier: racecheck cannot follow a named one here in fp16.
#pragma once

#include "based/chunk/key_gradient.cuh"
#include "based/chunk/output.cuh"
#include "based/chunk/state.cuh"
#include "based/chunk/tuning.h"

namespace longwave::based {

enum class Job : std::uint8_t { kOutput, kValueGradient, kKeyGradient, kQueryGradient };

constexpr bool runs_backwards(Job job) {
  return job == Job::kValueGradient || job == Job::kKeyGradient;
}
constexpr bool is_key_gradient(Job job) {
  return job == Job::kKeyGradient || job == Job::kQueryGradient;
}

inline constexpr int kConsumerWarps = kChunk / kFrag;
inline constexpr int kMainThreads = kConsumerWarps * kWarpThreads + kWarpgroupThreads;

template <class Arch>
constexpr int launch_registers(Job job) {
  return job == Job::kOutput ? Tuning<Arch>::kForwardRegisters : kFullRegisters;
}

constexpr UnalignedNamedBarrier chunk_loaded() { return {0, kMainThreads}; }
constexpr UnalignedNamedBarrier first_chunk_loaded() { return {2, 2 * kWarpgroupThreads}; }

template <class Arch, class T>
struct MainSharedStorage {
  ChunkStage<T> chunks[2];
  RowTiles<T> row_tiles[kConsumerWarps];
  StateOperand<Arch, T> state;
  LastColumn<Arch, T> last_column;
  MBarrier state_ready;

  __device__ ChunkStage<T>& chunk(unsigned index) { return chunks[index % 2]; }
};

template <class Arch, Job TheJob, class T, bool Backwards>
__device__ __forceinline__ void state_mainloop(const WorkTile<T, Backwards>& work, bool has_prefix,
                                               int warp) {
  constexpr Totals kTotals = TheJob == Job::kOutput    ? Totals::kRounded
                             : is_key_gradient(TheJob) ? Totals::kExact
                                                       : Totals::kNone;
  auto& shared = shared_memory<MainSharedStorage<Arch, T>>();
  const bool stores_state = work.groups_after == 0 && !is_key_gradient(TheJob) &&
                            work.source().final_state.data != nullptr;
  shared.last_column.set(kWarpThreads * warp + lane_index(), 1);
  if (warp == 0 && lane_index() == 0) {
    shared.state_ready.init(kWarpgroupThreads);
  }
  StateAccumulator<Arch, T, Backwards>::sync_warpgroup();
  if (work.chunks > 0) {
    fence_proxy_async(Arch{});
    chunk_loaded().arrive();
  }
  StateAccumulator<Arch, T, Backwards> state(warp);
  const int earlier = work.group.index;
  // A first group runs ahead, and so brings the code into L2 for the others.
  if (earlier > 0) {
    const int unscanned = work.params.groups.need_scan() ? 0 : earlier - 1;
    const PartialState& latest = work.partial_state(earlier - 1);
    pdl_wait();
    state.template load<Acc::kZeroInit>(latest);
#pragma unroll 1
    for (int i = 0; i < unscanned; ++i) {
      state.template load<Acc::kAdd>(work.partial_state(i));
    }
  }
  if (work.source().initial_state.data != nullptr) {
    state.add_initial_state(work);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const bool is_last = chunk + 1 == work.chunks;
    if (chunk > 0 || has_prefix) {
      state.template store_operand<kTotals>(shared.state, work.params.scale);
    }
    fence_proxy_async(Arch{});
    if (chunk > 0 || has_prefix) {
      shared.state_ready.arrive();
    }
    if (chunk == 0) {
      first_chunk_loaded().arrive_and_wait();
    }
    if (!is_last || stores_state) {
      state.update(shared.chunk(chunk), shared.last_column);
    }
    if (!is_last) {
      chunk_loaded().arrive_and_wait();
    }
  }
  if (stores_state) {
    state.store_final_state(work);
  }
}

/// Starts a row warp's loads for a chunk, if there is such a chunk, as one group.
template <class Arch, Job TheJob, class T, bool Backwards>
__device__ __forceinline__ void producer_load(const WorkTile<T, Backwards>& work, int chunk,
                                              int warp) {
  auto& shared = shared_memory<MainSharedStorage<Arch, T>>();
  if (chunk < work.chunks) {
    RowTiles<T>& row_tiles = shared.row_tiles[warp];
    const int top = kFrag * warp;
    work.template load<kWarpThreads>(row_tiles.keys, work.target().keys, chunk, top, lane_index());
    if constexpr (is_key_gradient(TheJob)) {
      work.template load<kWarpThreads>(row_tiles.values, work.target().values, chunk, top,
                                       lane_index());
    }
    if (warp < kWarpgroupWarps) {
      const int thread = static_cast<int>(threadIdx.x);
      work.template load<kWarpgroupThreads>(shared.chunk(chunk), chunk, thread);
      if constexpr (TheJob != Job::kOutput) {
        if (chunk == 0 && work.params.groups.partial_states() == 0) {
          pdl_wait();
        }
        work.template load<kWarpgroupThreads>(shared.chunk(chunk).factors, chunk, thread);
      }
    }
  }
  cp_async_commit();
}

template <class Arch, Job TheJob, class T, bool Backwards>
__device__ __forceinline__ void consumer_mainloop(const WorkTile<T, Backwards>& work,
                                                  bool has_prefix, int warp) {
  using Consumer = std::conditional_t<is_key_gradient(TheJob), KeyGradientTile<Arch, T, Backwards>,
                                      OutputTile<Arch, T, Backwards>>;
  auto& shared = shared_memory<MainSharedStorage<Arch, T>>();
  const auto wait_for_chunk = [&](int chunk) {
    if (chunk < work.chunks) {
      cp_async_wait<0>();
      if (warp < kWarpgroupWarps) {
        shared.chunk(chunk).template reduce_key_max<kWarpgroupThreads>(
            static_cast<int>(threadIdx.x));
        fence_proxy_async(Arch{});
      }
      chunk_loaded().arrive_and_wait();
    }
  };
  producer_load<Arch, TheJob>(work, 0, warp);
  wait_for_chunk(0);
  if (work.chunks > 0 && warp < kWarpgroupWarps) {
    first_chunk_loaded().arrive();
  }
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    Consumer consumer(work.params, shared.row_tiles[warp], shared.chunk(chunk), shared.last_column,
                      kFrag * warp);
    __syncwarp();
    producer_load<Arch, TheJob>(work, chunk + 1, warp);
#pragma unroll 1
    for (int token = 0; token <= kFrag * warp; token += kSubChunk) {
      consumer.add_intra_chunk(token);
    }
    if (chunk > 0 || has_prefix) {
      consumer.add_inter_chunk(shared.state, {shared.state_ready, chunk - (has_prefix ? 0U : 1U)});
    }
    consumer.wait_for_gemms();
    wait_for_chunk(chunk + 1);
    consumer.epilogue(work, chunk, shared.row_tiles[warp]);
  }
}

template <class Arch, class T, Job TheJob>
__device__ __forceinline__ void run_work_tile(const Params& params) {
  constexpr int kLaunch = launch_registers<Arch>(TheJob);
  constexpr int kReleased =
      2 * (kFullRegisters - kLaunch);  // by each warpgroup of rows, for that of M
  const WorkTile<T, runs_backwards(TheJob)> work{params, static_cast<int>(blockIdx.x)};
  if (work.groups_after >= 0) {
    const bool has_prefix = work.group.index > 0 || work.source().initial_state.data != nullptr;
    if (const int warp = warp_index(); warp < kConsumerWarps) {
      set_max_registers<kLaunch - kReleased, kLaunch>(Arch{});
      consumer_mainloop<Arch, TheJob>(work, has_prefix, warp);
    } else {
      set_max_registers<kLaunch + 2 * kReleased, kLaunch>(Arch{});
      state_mainloop<Arch, TheJob>(work, has_prefix, warp - kConsumerWarps);
    }
  }
  pdl_wait();  // so that this kernel's end implies that one's
}

template <class Arch, class T>
__global__ void __maxnreg__(launch_registers<Arch>(Job::kOutput))
    chunk_forward(const __grid_constant__ Params params) {
  static_assert(sizeof(MainSharedStorage<Arch, T>) <= Arch::kSharedLimit);
  run_work_tile<Arch, T, Job::kOutput>(params);
}

inline constexpr int kGradientJobs = 3;

/// The grid is (groups and scans, jobs).
template <class Arch, class T>
__global__ void __launch_bounds__(kMainThreads, 1)
    chunk_backward(const __grid_constant__ Params params) {
  pdl_launch_dependents();
  if (blockIdx.y == 0) {
    run_work_tile<Arch, T, Job::kKeyGradient>(params);
  } else if (blockIdx.y == 1) {
    run_work_tile<Arch, T, Job::kQueryGradient>(params);
  } else {
    run_work_tile<Arch, T, Job::kValueGradient>(params);
  }
}

}  // namespace longwave::based
