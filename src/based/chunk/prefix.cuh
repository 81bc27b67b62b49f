// The moments of whole groups, and their running sums.
//
// Roles      A warpgroup holds M. Two more warps load chunks.
// Shared     Four chunks: 88 KB, and 104 KB on Hopper.
// Barriers   chunk begins:  its data has arrived, and the buffer of the one before is free.
#pragma once

#include "based/chunk/state.cuh"

namespace longwave::based {

inline constexpr int kSummaryStages = 4;
inline constexpr int kSummaryLoaders = 2 * kWarpThreads;
inline constexpr int kSummaryThreads = kWarpgroupThreads + kSummaryLoaders;

template <class Arch, class T>
struct SummaryShared {
  Summands<T> chunks[kSummaryStages];
  LastColumn<Arch, T> last_column;
};

template <class Arch, class T, bool Backwards>
__device__ void summarise_group(const Params& params, int block) {
  const UnalignedNamedBarrier chunk_begins{0, kSummaryThreads};
  const Work<T, Backwards> work{params, block};
  if (work.groups_after <= 0 && params.groups.sequences.packed()) {
    return;
  }
  // A last group only holds its place for a while; see `launch_prefixes`.
  const int chunks = work.groups_after > 0 ? work.chunks : 1;
  auto& shared = shared_memory<SummaryShared<Arch, T>>();
  if (warp_index() >= kWarpgroupWarps) {
    const int thread = static_cast<int>(threadIdx.x % kSummaryLoaders);
#pragma unroll 1
    for (int ahead = 0; ahead < chunks + kSummaryStages - 1; ++ahead) {
      if (ahead >= kSummaryStages - 1) {
        cp_async_wait<kSummaryStages - 2>();
        shared.chunks[(ahead + 1) % kSummaryStages].template measure_keys<kSummaryLoaders>(thread);
        chunk_begins.arrive_and_wait();
      }
      if (ahead < chunks) {
        Summands<T>& slot = shared.chunks[ahead % kSummaryStages];
        work.template load<kSummaryLoaders>(slot, ahead, thread);
        if constexpr (Backwards) {
          work.template load<kSummaryLoaders>(slot.factors, ahead, thread);
        }
      }
      cp_async_commit();
    }
    return;
  }

  shared.last_column.set(static_cast<int>(threadIdx.x), 1);
  Moments<Arch, T, Backwards> moments(warp_index());
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    chunk_begins.arrive_and_wait();
    fence_proxy_async(Arch{});
    moments.absorb(shared.chunks[chunk % kSummaryStages], shared.last_column);
  }
  if (work.groups_after > 0) {
    moments.store(work.summary(work.group.index));
  }
}

/// The grid is (groups and scans, directions).
template <class Arch, class T>
__global__ void __launch_bounds__(kSummaryThreads, 2)
    summarise(const __grid_constant__ Params params) {
  static_assert(sizeof(SummaryShared<Arch, T>) <= Arch::kSharedLimit);
  // In this order, a replay that has started may read the tokens' factors.
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.y == 0) {
    summarise_group<Arch, T, false>(params, static_cast<int>(blockIdx.x));
  } else {
    summarise_group<Arch, T, true>(params, static_cast<int>(blockIdx.x));
  }
}

inline constexpr int kScanThreads = 128;
inline constexpr int kSummaryQuads = sizeof(ParkedMoments) / sizeof(float4);

inline constexpr int kScanQuads = 2 * kScanThreads;  ///< of a block

/// A thread follows twice four numbers through the summaries of one sequence. The grid is
/// (sequences and scans of both directions, parts of a summary).
///
/// Its loads wait in shared memory, not in registers. So a block of the replay fits beside it, and
/// can begin on its first chunk.
template <class Arch>
__global__ void __maxnreg__(32) scan(const __grid_constant__ Params params) {
  constexpr int kLoadsInFlight = 12;
  __shared__ float4 arrivals[kLoadsInFlight][kScanQuads];
  pdl_launch_dependents();
  const unsigned scans = params.direction_count * params.scans();
  const unsigned quad = blockIdx.y * kScanQuads + threadIdx.x;
  const Span span = params.groups.sequences[static_cast<int>(blockIdx.x / scans)];
  const int summaries = params.groups.count(span.length) - 1;
  const std::size_t stride = std::size_t{scans} * kSummaryQuads;
  float4* mine = reinterpret_cast<float4*>(params.summaries + blockIdx.x % scans) +
                 params.groups.first_summary(span) * stride + quad;
  float4 sums[kScanQuads / kScanThreads] = {};
  pdl_wait();
  for (int first = 0; first < summaries; first += kLoadsInFlight, mine += kLoadsInFlight * stride) {
    const auto for_each = [&](auto visit) {
      float4* parked = mine;
#pragma unroll 1
      for (int i = 0; i < min(summaries - first, kLoadsInFlight); ++i, parked += stride) {
#pragma unroll
        for (int j = 0; j < kScanQuads; j += kScanThreads) {
          if (quad + j < kSummaryQuads) {
            visit(parked[j], arrivals[i][threadIdx.x + j], sums[j / kScanThreads]);
          }
        }
      }
    };
    for_each([](float4& parked, float4& x, float4& /*sum*/) {
      cp_async_128(shared_address(&x), &parked, sizeof(x));
    });
    cp_async_commit();
    cp_async_wait<0>();
    for_each([](float4& parked, const float4& x, float4& sum) {
      parked = sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    });
  }
}

}  // namespace longwave::based
