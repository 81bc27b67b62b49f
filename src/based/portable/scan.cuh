// Based as a group-parallel scan, on mma.sync. With features f such that w_ij = f(q_i) . f(k_j),
//
//     o_i = f(q_i) M + sum over the chunk's j <= i of w_ij (v_j, 1),   M = sum of f(k_j) (v_j, 1)
//
// where M runs over all tokens before the chunk, and the last column is the denominator.
//
//     summarise   the M of each group but the last, alone
//     scan        their running sums, in place and in order; a replay adds up a few itself
//     replay      each group's results, starting from the sum before it
//
// The backward pass does this in both directions at once, and replays three times: for d_q with M,
// and for d_k and d_v with the sums of f(q_i) times the gradients of numerator and denominator.
//
// Roles      Two warps load chunks. Five hold M, a shift each. In a replay, four more answer 32
//            rows each. The first of those has the fewest tokens to meet, and so shares its
//            scheduler with two of the five.
// Shared     summarise: four chunks, 84 KB. replay: two chunks, the rounded M and the results,
//            87 KB; 103 KB for gradients.
// Barriers   chunk begins:   its data has arrived, and the buffers of the one before are free.
//            history ready:  M before the chunk is published. Rows meet the chunk's own tokens
//                            first, which in the first chunk overlaps the wait for the scan.
#pragma once

#include "based/portable/attend.cuh"
#include "based/portable/differentiate.cuh"
#include "based/portable/moments.cuh"

namespace longwave::based {

/// A barrier that roles come to from different places, which __syncthreads and bar.sync forbid.
template <int Number, int Threads>
struct Meeting {
  __device__ static void arrive_and_wait() {
    asm volatile("barrier.sync %0, %1;" ::"n"(Number), "n"(Threads) : "memory");
  }
  __device__ static void arrive() {
    asm volatile("barrier.arrive %0, %1;" ::"n"(Number), "n"(Threads) : "memory");
  }
};

inline constexpr int kSummaryStages = 4;
inline constexpr int kSummaryThreads = kMomentThreads + kLoadThreads;

template <class T>
struct SummaryShared {
  Summands<T> chunks[kSummaryStages];
};

template <class T, bool Backwards>
__device__ void summarise_group(const Params& params, int block) {
  using ChunkBegins = Meeting<0, kSummaryThreads>;
  const Work<T, Backwards> work{params, block};
  if (work.groups_after <= 0) {
    return;
  }
  auto& shared = shared_memory<SummaryShared<T>>();
  if (warp_index() >= kShifts) {
    const int thread = static_cast<int>(threadIdx.x % kLoadThreads);
#pragma unroll 1
    for (int ahead = 0; ahead < work.chunks + kSummaryStages - 1; ++ahead) {
      if (ahead >= kSummaryStages - 1) {
        wait_for_copies<kSummaryStages - 2>();
        ChunkBegins::arrive_and_wait();
      }
      if (ahead < work.chunks) {
        Summands<T>& slot = shared.chunks[ahead % kSummaryStages];
        work.load(slot.keys, work.summed().keys, ahead, thread);
        work.load(slot.values, work.summed().values, ahead, thread);
        if constexpr (Backwards) {
          work.load(slot.factors, ahead, thread);
        }
      }
      commit_copies();
    }
    return;
  }

  Moments<T, Backwards> moments(warp_index());
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    ChunkBegins::arrive_and_wait();
    moments.absorb(shared.chunks[chunk % kSummaryStages]);
  }
  moments.store(work.summary(work.group.index));
}

/// The grid is (groups and scans, directions).
template <class T>
__global__ void __launch_bounds__(kSummaryThreads, 2)
    summarise(const __grid_constant__ Params params) {
  // In this order, a replay that has started may read the tokens' factors.
  wait_for_previous_kernel();
  release_next_kernel();
  if (blockIdx.y == 0) {
    summarise_group<T, false>(params, static_cast<int>(blockIdx.x));
  } else {
    summarise_group<T, true>(params, static_cast<int>(blockIdx.x));
  }
}

inline constexpr int kScanThreads = 96;
inline constexpr int kScanBlocksPerSummary = sizeof(ParkedMoments) / sizeof(float4) / kScanThreads;
static_assert(sizeof(ParkedMoments) == sizeof(float4) * kScanThreads * kScanBlocksPerSummary);

/// A thread follows four numbers through the summaries of one sequence.
__global__ void __launch_bounds__(kScanThreads) scan(const __grid_constant__ Params params) {
  constexpr int kLoadsInFlight = 12;
  release_next_kernel();
  const unsigned blocks_per_sequence = gridDim.x / params.groups.sequences.count;
  const Span span = params.groups.sequences[static_cast<int>(blockIdx.x / blocks_per_sequence)];
  const int summaries = params.groups.count(span.length) - 1;
  const std::size_t stride = std::size_t{blocks_per_sequence} * kScanThreads;
  float4* mine = reinterpret_cast<float4*>(params.summaries) +
                 params.groups.first_summary(span) * stride +
                 std::size_t{blockIdx.x % blocks_per_sequence} * kScanThreads + threadIdx.x;
  float4 sum{};
  wait_for_previous_kernel();
  for (int first = 0; first < summaries; first += kLoadsInFlight) {
    float4 x[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      x[i] = first + i < summaries ? __ldcg(mine + (first + i) * stride) : float4{};
    }
    __syncwarp();  // keeps the loads together
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      sum = {sum.x + x[i].x, sum.y + x[i].y, sum.z + x[i].z, sum.w + x[i].w};
      if (first + i < summaries) {
        mine[(first + i) * stride] = sum;
      }
    }
  }
}

enum class Job : std::uint8_t { kOutput, kValueGradient, kKeyGradient, kQueryGradient };

constexpr bool runs_backwards(Job job) {
  return job == Job::kValueGradient || job == Job::kKeyGradient;
}
constexpr bool differentiates(Job job) {
  return job == Job::kKeyGradient || job == Job::kQueryGradient;
}

inline constexpr int kRowWarps = kChunk / kSpan;
inline constexpr int kReplayThreads = kRowWarps * kWarpThreads + kMomentThreads + kLoadThreads;

using ChunkBegins = Meeting<0, kReplayThreads>;
using HistoryReady = Meeting<1, kReplayThreads - kLoadThreads>;

template <class T, Job TheJob>
struct ReplayShared {
  KeyTile<T> rows[2];
  Summands<T> chunks[2];
  RoundedMoments<T> history;
  /// The rows' values: loaded to differentiate, and otherwise on their way out.
  ValueTile<T> own_values[differentiates(TheJob) ? 2 : 1];
};

template <Job TheJob, class T, bool Backwards>
__device__ void load_chunks(const Work<T, Backwards>& work, int thread) {
  auto& shared = shared_memory<ReplayShared<T, TheJob>>();
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const int slot = chunk % 2;
    work.load(shared.rows[slot], work.other().keys, chunk, thread);
    work.load(shared.chunks[slot].keys, work.summed().keys, chunk, thread);
    work.load(shared.chunks[slot].values, work.summed().values, chunk, thread);
    if constexpr (differentiates(TheJob)) {
      work.load(shared.own_values[slot], work.other().values, chunk, thread);
    }
    if constexpr (TheJob != Job::kOutput) {
      if (chunk == 0 && work.params.groups.summaries() == 0) {
        wait_for_previous_kernel();
      }
      work.load(shared.chunks[slot].factors, chunk, thread);
    }
    commit_copies();
    wait_for_copies<0>();
    ChunkBegins::arrive_and_wait();
  }
}

template <Job TheJob, class T, bool Backwards>
__device__ void carry_moments(const Work<T, Backwards>& work, bool has_history, int shift) {
  auto& shared = shared_memory<ReplayShared<T, TheJob>>();
  const bool stores_state =
      work.groups_after == 0 && !differentiates(TheJob) && work.summed().last_state.data != nullptr;
  if (work.chunks > 0) {
    ChunkBegins::arrive_and_wait();
  }
  wait_for_previous_kernel();
  Moments<T, Backwards> moments(shift);
  const int earlier = work.group.index;
#pragma unroll 1
  for (int i = work.params.groups.need_scan() ? max(earlier - 1, 0) : 0; i < earlier; ++i) {
    moments.add(work.summary(i));
  }
  if (work.summed().first_state.data != nullptr) {
    moments.add_first_state(work);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const bool is_last = chunk + 1 == work.chunks;
    if (chunk > 0 || has_history) {
      moments.publish(shared.history, work.params.scale, {2, kMomentThreads});
      HistoryReady::arrive();
    }
    if (!is_last || stores_state) {
      moments.absorb(shared.chunks[chunk % 2]);
    }
    if (!is_last) {
      ChunkBegins::arrive_and_wait();
    }
  }
  if (stores_state) {
    moments.store_last_state(work);
  }
}

template <Job TheJob, class T, bool Backwards>
__device__ void answer_rows(const Work<T, Backwards>& work, bool has_history, int first) {
  auto& shared = shared_memory<ReplayShared<T, TheJob>>();
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const int slot = chunk % 2;
    ChunkBegins::arrive_and_wait();
    auto rows = [&] {
      if constexpr (differentiates(TheJob)) {
        const auto& own_values = shared.own_values[slot];
        return Differentiate<T, Backwards>(work.params, shared.rows[slot], own_values,
                                           shared.chunks[slot], first);
      } else {
        return Attend<T, Backwards>(work.params, shared.rows[slot], shared.chunks[slot], first);
      }
    }();
#pragma unroll 1
    for (int token = 0; token < first; token += kSpan) {
      rows.template add_span<false>(token);
    }
    rows.template add_span<true>(first);
    if (chunk > 0 || has_history) {
      HistoryReady::arrive_and_wait();
      rows.add_history(shared.history);
    }
    if constexpr (differentiates(TheJob)) {
      rows.store(work, chunk);
    } else {
      rows.store(work, chunk, shared.own_values[0]);
    }
  }
}

template <class T, Job TheJob>
__device__ void replay_group(const Params& params) {
  const Work<T, runs_backwards(TheJob)> work{params, static_cast<int>(blockIdx.x)};
  if (work.groups_after < 0) {
    wait_for_previous_kernel();  // so that this kernel's end implies that one's
    return;
  }
  const bool has_history = work.group.index > 0 || work.summed().first_state.data != nullptr;
  if (const int warp = warp_index(); warp < kRowWarps) {
    answer_rows<TheJob>(work, has_history, kSpan * warp);
  } else if (warp < kRowWarps + kShifts) {
    carry_moments<TheJob>(work, has_history, warp - kRowWarps);
  } else {
    load_chunks<TheJob>(work, static_cast<int>(threadIdx.x % kLoadThreads));
  }
}

template <class T>
__global__ void __launch_bounds__(kReplayThreads, 1) replay(const __grid_constant__ Params params) {
  replay_group<T, Job::kOutput>(params);
}

inline constexpr int kGradientJobs = 3;

/// The grid is (groups and scans, jobs).
template <class T>
__global__ void __launch_bounds__(kReplayThreads, 1)
    replay_gradients(const __grid_constant__ Params params) {
  release_next_kernel();
  if (blockIdx.y == 0) {
    replay_group<T, Job::kKeyGradient>(params);
  } else if (blockIdx.y == 1) {
    replay_group<T, Job::kQueryGradient>(params);
  } else {
    replay_group<T, Job::kValueGradient>(params);
  }
}

}  // namespace longwave::based
