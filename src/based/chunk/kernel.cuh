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
constexpr bool differentiates(Job job) {
  return job == Job::kKeyGradient || job == Job::kQueryGradient;
}

inline constexpr int kRowWarps = kChunk / kFrag;
inline constexpr int kReplayThreads = kRowWarps * kWarpThreads + kWarpgroupThreads;

template <class Arch>
constexpr int launch_registers(Job job) {
  return job == Job::kOutput ? Tuning<Arch>::kForwardRegisters : kFullRegisters;
}

constexpr UnalignedNamedBarrier chunk_begins() { return {0, kReplayThreads}; }
constexpr UnalignedNamedBarrier first_arrived() { return {2, 2 * kWarpgroupThreads}; }

template <class Arch, class T>
struct ReplayShared {
  Summands<T> chunks[2];
  OwnRows<T> own[kRowWarps];
  RoundedMoments<Arch, T> history;
  LastColumn<Arch, T> last_column;
  MBarrier history_ready;

  __device__ Summands<T>& chunk(unsigned index) { return chunks[index % 2]; }
};

template <class Arch, Job TheJob, class T, bool Backwards>
__device__ __forceinline__ void carry_moments(const Work<T, Backwards>& work, bool has_history,
                                              int warp) {
  constexpr Totals kTotals = TheJob == Job::kOutput   ? Totals::kRounded
                             : differentiates(TheJob) ? Totals::kExact
                                                      : Totals::kNone;
  auto& shared = shared_memory<ReplayShared<Arch, T>>();
  const bool stores_state =
      work.groups_after == 0 && !differentiates(TheJob) && work.summed().last_state.data != nullptr;
  shared.last_column.set(kWarpThreads * warp + lane_index(), 1);
  if (warp == 0 && lane_index() == 0) {
    shared.history_ready.init(kWarpgroupThreads);
  }
  Moments<Arch, T, Backwards>::meet();
  if (work.chunks > 0) {
    fence_proxy_async(Arch{});
    chunk_begins().arrive();
  }
  Moments<Arch, T, Backwards> moments(warp);
  const int earlier = work.group.index;
  // A first group runs ahead, and so brings the code into L2 for the others.
  if (earlier > 0) {
    const int unscanned = work.params.groups.need_scan() ? 0 : earlier - 1;
    const ParkedMoments& latest = work.summary(earlier - 1);
    pdl_wait();
    moments.template load<Acc::kZeroInit>(latest);
#pragma unroll 1
    for (int i = 0; i < unscanned; ++i) {
      moments.template load<Acc::kAdd>(work.summary(i));
    }
  }
  if (work.summed().first_state.data != nullptr) {
    moments.add_first_state(work);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const bool is_last = chunk + 1 == work.chunks;
    if (chunk > 0 || has_history) {
      moments.template publish<kTotals>(shared.history, work.params.scale);
    }
    fence_proxy_async(Arch{});
    if (chunk > 0 || has_history) {
      shared.history_ready.arrive();
    }
    if (chunk == 0) {
      first_arrived().arrive_and_wait();
    }
    if (!is_last || stores_state) {
      moments.absorb(shared.chunk(chunk), shared.last_column);
    }
    if (!is_last) {
      chunk_begins().arrive_and_wait();
    }
  }
  if (stores_state) {
    moments.store_last_state(work);
  }
}

/// Starts a row warp's loads for a chunk, if there is such a chunk, as one group.
template <class Arch, Job TheJob, class T, bool Backwards>
__device__ __forceinline__ void load_chunk(const Work<T, Backwards>& work, int chunk, int warp) {
  auto& shared = shared_memory<ReplayShared<Arch, T>>();
  if (chunk < work.chunks) {
    OwnRows<T>& own = shared.own[warp];
    const int top = kFrag * warp;
    work.template load<kWarpThreads>(own.keys, work.other().keys, chunk, top, lane_index());
    if constexpr (differentiates(TheJob)) {
      work.template load<kWarpThreads>(own.values, work.other().values, chunk, top, lane_index());
    }
    if (warp < kWarpgroupWarps) {
      const int thread = static_cast<int>(threadIdx.x);
      work.template load<kWarpgroupThreads>(shared.chunk(chunk), chunk, thread);
      if constexpr (TheJob != Job::kOutput) {
        if (chunk == 0 && work.params.groups.summaries() == 0) {
          pdl_wait();
        }
        work.template load<kWarpgroupThreads>(shared.chunk(chunk).factors, chunk, thread);
      }
    }
  }
  cp_async_commit();
}

template <class Arch, Job TheJob, class T, bool Backwards>
__device__ __forceinline__ void answer_rows(const Work<T, Backwards>& work, bool has_history,
                                            int warp) {
  using Rows = std::conditional_t<differentiates(TheJob), Differentiate<Arch, T, Backwards>,
                                  Attend<Arch, T, Backwards>>;
  auto& shared = shared_memory<ReplayShared<Arch, T>>();
  const auto begin = [&](int chunk) {
    if (chunk < work.chunks) {
      cp_async_wait<0>();
      if (warp < kWarpgroupWarps) {
        shared.chunk(chunk).template measure_keys<kWarpgroupThreads>(static_cast<int>(threadIdx.x));
        fence_proxy_async(Arch{});
      }
      chunk_begins().arrive_and_wait();
    }
  };
  load_chunk<Arch, TheJob>(work, 0, warp);
  begin(0);
  if (work.chunks > 0 && warp < kWarpgroupWarps) {
    first_arrived().arrive();
  }
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    Rows rows(work.params, shared.own[warp], shared.chunk(chunk), shared.last_column, kFrag * warp);
    __syncwarp();
    load_chunk<Arch, TheJob>(work, chunk + 1, warp);
#pragma unroll 1
    for (int token = 0; token <= kFrag * warp; token += kSpan) {
      rows.add_span(token);
    }
    if (chunk > 0 || has_history) {
      rows.add_history(shared.history, {shared.history_ready, chunk - (has_history ? 0U : 1U)});
    }
    rows.finish();
    begin(chunk + 1);
    rows.store(work, chunk, shared.own[warp]);
  }
}

template <class Arch, class T, Job TheJob>
__device__ __forceinline__ void replay_group(const Params& params) {
  constexpr int kLaunch = launch_registers<Arch>(TheJob);
  constexpr int kSpared =
      2 * (kFullRegisters - kLaunch);  // by each warpgroup of rows, for that of M
  const Work<T, runs_backwards(TheJob)> work{params, static_cast<int>(blockIdx.x)};
  if (work.groups_after >= 0) {
    const bool has_history = work.group.index > 0 || work.summed().first_state.data != nullptr;
    if (const int warp = warp_index(); warp < kRowWarps) {
      set_max_registers<kLaunch - kSpared, kLaunch>(Arch{});
      answer_rows<Arch, TheJob>(work, has_history, warp);
    } else {
      set_max_registers<kLaunch + 2 * kSpared, kLaunch>(Arch{});
      carry_moments<Arch, TheJob>(work, has_history, warp - kRowWarps);
    }
  }
  pdl_wait();  // so that this kernel's end implies that one's
}

template <class Arch, class T>
__global__ void __maxnreg__(launch_registers<Arch>(Job::kOutput))
    replay(const __grid_constant__ Params params) {
  static_assert(sizeof(ReplayShared<Arch, T>) <= Arch::kSharedLimit);
  replay_group<Arch, T, Job::kOutput>(params);
}

inline constexpr int kGradientJobs = 3;

/// The grid is (groups and scans, jobs).
template <class Arch, class T>
__global__ void __launch_bounds__(kReplayThreads, 1)
    replay_gradients(const __grid_constant__ Params params) {
  pdl_launch_dependents();
  if (blockIdx.y == 0) {
    replay_group<Arch, T, Job::kKeyGradient>(params);
  } else if (blockIdx.y == 1) {
    replay_group<Arch, T, Job::kQueryGradient>(params);
  } else {
    replay_group<Arch, T, Job::kValueGradient>(params);
  }
}

}  // namespace longwave::based
