// Based as a group-parallel scan, on mma.sync. With features f such that w_ij = f(q_i) . f(k_j),
//
//     o_i = f(q_i) M + sum over the chunk's j <= i of w_ij (v_j, 1),   M = sum of f(k_j) (v_j, 1)
//
// where M runs over all tokens before the chunk, and the last column is the denominator.
//
//     summarise   the M of each group but the last, alone
//     scan        their running sums, in place and in order
//     replay      each group's results, starting from the sum before it
//
// The backward pass does this in both directions at once, and replays three times: for d_q with M,
// and for d_k and d_v with the sums of f(q_i) times the gradients of numerator and denominator.
//
// Roles      Five warps load chunks and hold M, a shift each. In a replay, four more answer 32 rows
//            each. The first has the fewest tokens to meet, and so shares its scheduler with two of
//            the five.
// Shared     summarise: four chunks, 84 KB. replay: two chunks and two rounded M, 92 KB; 124 KB for
//            gradients.
// Barriers   One for the whole block before each chunk: its data has arrived, M before it is
//            published, and the buffers of the chunk before are free.
#pragma once

#include "based/portable/attend.cuh"
#include "based/portable/differentiate.cuh"
#include "based/portable/moments.cuh"

namespace longwave::based {

inline constexpr int kSummaryStages = 4;

template <class T>
struct SummaryShared {
  Summands<T> chunks[kSummaryStages];
};

template <class T, bool Backwards>
__device__ void summarise_group(const Params& params, int block) {
  const Work<T, Backwards> work{params, block};
  wait_for_previous_kernel();
  if (work.groups_after <= 0) {
    return;
  }
  auto& shared = shared_memory<SummaryShared<T>>();
  Moments<T, Backwards> moments(warp_index());
#pragma unroll 1
  for (int ahead = 0; ahead < work.chunks + kSummaryStages - 1; ++ahead) {
    const int chunk = ahead - (kSummaryStages - 1);
    if (chunk >= 0) {
      wait_for_copies<kSummaryStages - 2>();
      __syncthreads();
    }
    if (ahead < work.chunks) {
      Summands<T>& slot = shared.chunks[ahead % kSummaryStages];
      const int thread = static_cast<int>(threadIdx.x);
      work.load(slot.keys, work.summed().keys, ahead, thread);
      work.load(slot.values, work.summed().values, ahead, thread);
      if constexpr (Backwards) {
        work.load(slot.factors, ahead, thread);
      }
    }
    commit_copies();
    if (chunk >= 0) {
      moments.absorb(shared.chunks[chunk % kSummaryStages]);
    }
  }
  moments.store(work.summary(work.group.index));
}

/// The grid is (groups and scans, directions).
template <class T>
__global__ void __launch_bounds__(kMomentThreads, 2)
    summarise(const __grid_constant__ Params params) {
  release_next_kernel();
  if (blockIdx.y == 0) {
    summarise_group<T, false>(params, static_cast<int>(blockIdx.x));
  } else {
    summarise_group<T, true>(params, static_cast<int>(blockIdx.x));
  }
}

inline constexpr int kScanThreads = 192;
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
inline constexpr int kReplayThreads = kRowWarps * kWarpThreads + kMomentThreads;

template <class T>
struct ReplayShared {
  KeyTile<T> rows[2];
  Summands<T> chunks[2];
  RoundedMoments<T> before[2];
};

template <class T>
struct GradientShared : ReplayShared<T> {
  ValueTile<T> own_values[2];
};

/// The two roles come to this barrier from different places, which __syncthreads may not.
__device__ inline void begin_chunk() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <Job TheJob, class T, bool Backwards>
__device__ void carry_moments(const Work<T, Backwards>& work, bool has_history, int shift) {
  auto& shared = shared_memory<ReplayShared<T>>();
  const int thread = shift * kWarpThreads + lane_index();
  const bool stores_state =
      work.groups_after == 0 && !differentiates(TheJob) && work.summed().last_state.data != nullptr;
  Moments<T, Backwards> moments(shift);
#pragma unroll 1
  for (int next = 0; next <= work.chunks; ++next) {
    Summands<T>& slot = shared.chunks[next % 2];
    if (next < work.chunks) {
      work.load(shared.rows[next % 2], work.other().keys, next, thread);
      work.load(slot.keys, work.summed().keys, next, thread);
      work.load(slot.values, work.summed().values, next, thread);
      if constexpr (differentiates(TheJob)) {
        work.load(shared_memory<GradientShared<T>>().own_values[next % 2], work.other().values,
                  next, thread);
      }
    }
    if (next == 0) {
      wait_for_previous_kernel();
    }
    if (TheJob != Job::kOutput && next < work.chunks) {
      work.load(slot.factors, next, thread);
    }
    commit_copies();

    if (next == 0) {
      if (work.group.index > 0) {
        moments.load(work.summary(work.group.index - 1));
      }
      if (work.summed().first_state.data != nullptr) {
        moments.add_first_state(work);
      }
    } else if (next < work.chunks || stores_state) {
      moments.absorb(shared.chunks[(next - 1) % 2]);
    }
    if (next < work.chunks) {
      if (next > 0 || has_history) {
        moments.publish(shared.before[next % 2], work.params.scale, {1, kMomentThreads});
      }
      wait_for_copies<0>();
      begin_chunk();
    }
  }
  if (stores_state) {
    moments.store_last_state(work);
  }
}

template <Job TheJob, class T, bool Backwards>
__device__ void answer_rows(const Work<T, Backwards>& work, bool has_history, int first) {
  const auto& shared = shared_memory<ReplayShared<T>>();
#pragma unroll 1
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const int slot = chunk % 2;
    begin_chunk();
    auto rows = [&] {
      if constexpr (differentiates(TheJob)) {
        const auto& own_values = shared_memory<GradientShared<T>>().own_values[slot];
        return Differentiate<T, Backwards>(work.params, shared.rows[slot], own_values,
                                           shared.chunks[slot], first);
      } else {
        return Attend<T, Backwards>(work.params, shared.rows[slot], shared.chunks[slot], first);
      }
    }();
    if (chunk > 0 || has_history) {
      rows.add_history(shared.before[slot]);
    }
#pragma unroll 1
    for (int token = 0; token < first; token += kSpan) {
      rows.template add_span<false>(token);
    }
    rows.template add_span<true>(first);
    rows.store(work, chunk);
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
  } else {
    carry_moments<TheJob>(work, has_history, warp - kRowWarps);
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
