// The moments of whole groups, and their running sums.
//
// Roles      A warpgroup holds M. Two more warps load chunks.
// Shared     Four chunks: 88 KB, and 104 KB on Hopper.
// Barriers   chunk begins:  its data has arrived, and the buffer of the one before is free.
#pragma once

#include "based/chunk/state.cuh"

namespace longwave::based {

inline constexpr int kPartialStages = 4;
inline constexpr int kPartialProducerThreads = 2 * kWarpThreads;
inline constexpr int kPartialThreads = kWarpgroupThreads + kPartialProducerThreads;

template <class Arch, class T>
struct PartialSharedStorage {
  ChunkStage<T> chunks[kPartialStages];
  LastColumn<Arch, T> last_column;
};

template <class Arch, class T, bool Backwards>
__device__ void compute_partial_state(const Params& params, int block) {
  const UnalignedNamedBarrier chunk_loaded{0, kPartialThreads};
  const WorkTile<T, Backwards> work{params, block};
  if (work.groups_after <= 0 && params.groups.sequences.packed()) {
    return;
  }
  // A last group only holds its place for a while; see `launch_prefixes`.
  const int chunks = work.groups_after > 0 ? work.chunks : 1;
  auto& shared = shared_memory<PartialSharedStorage<Arch, T>>();
  if (warp_index() >= kWarpgroupWarps) {
    const int thread = static_cast<int>(threadIdx.x % kPartialProducerThreads);
#pragma unroll 1
    for (int ahead = 0; ahead < chunks + kPartialStages - 1; ++ahead) {
      if (ahead >= kPartialStages - 1) {
        cp_async_wait<kPartialStages - 2>();
        shared.chunks[(ahead + 1) % kPartialStages]
            .template reduce_key_max<kPartialProducerThreads>(thread);
        chunk_loaded.arrive_and_wait();
      }
      if (ahead < chunks) {
        ChunkStage<T>& stage = shared.chunks[ahead % kPartialStages];
        work.template load<kPartialProducerThreads>(stage, ahead, thread);
        if constexpr (Backwards) {
          work.template load<kPartialProducerThreads>(stage.factors, ahead, thread);
        }
      }
      cp_async_commit();
    }
    return;
  }

  shared.last_column.set(static_cast<int>(threadIdx.x), 1);
  StateAccumulator<Arch, T, Backwards> state(warp_index());
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    chunk_loaded.arrive_and_wait();
    fence_proxy_async(Arch{});
    state.update(shared.chunks[chunk % kPartialStages], shared.last_column);
  }
  if (work.groups_after > 0) {
    state.store(work.partial_state(work.group.index));
  }
}

/// The grid is (groups and scans, directions).
template <class Arch, class T>
__global__ void __launch_bounds__(kPartialThreads, 2)
    compute_partial_states(const __grid_constant__ Params params) {
  static_assert(sizeof(PartialSharedStorage<Arch, T>) <= Arch::kSharedLimit);
  // In this order, a replay that has started may read the tokens' factors.
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.y == 0) {
    compute_partial_state<Arch, T, false>(params, static_cast<int>(blockIdx.x));
  } else {
    compute_partial_state<Arch, T, true>(params, static_cast<int>(blockIdx.x));
  }
}

inline constexpr int kScanThreads = 128;
inline constexpr int kStateQuads = sizeof(PartialState) / sizeof(float4);

inline constexpr int kScanQuads = 2 * kScanThreads;  ///< of a block

/// A thread follows twice four numbers through the summaries of one sequence. The grid is
/// (sequences and scans of both directions, parts of a summary).
///
/// Its loads wait in shared memory, not in registers. So a block of the replay fits beside it, and
/// can begin on its first chunk.
template <class Arch>
__global__ void __maxnreg__(32) prefix_scan(const __grid_constant__ Params params) {
  constexpr int kLoadsInFlight = 12;
  __shared__ float4 staged[kLoadsInFlight][kScanQuads];
  pdl_launch_dependents();
  const unsigned scans = params.direction_count * params.head_slices();
  const unsigned quad = blockIdx.y * kScanQuads + threadIdx.x;
  const Span span = params.groups.sequences[static_cast<int>(blockIdx.x / scans)];
  const int partial_states = params.groups.count(span.length) - 1;
  const std::size_t stride = std::size_t{scans} * kStateQuads;
  float4* cursor = reinterpret_cast<float4*>(params.partial_states + blockIdx.x % scans) +
                   params.groups.first_partial_state(span) * stride + quad;
  float4 sums[kScanQuads / kScanThreads] = {};
  pdl_wait();
  for (int first = 0; first < partial_states;
       first += kLoadsInFlight, cursor += kLoadsInFlight * stride) {
    const auto for_each = [&](auto visit) {
      float4* partial = cursor;
#pragma unroll 1
      for (int i = 0; i < min(partial_states - first, kLoadsInFlight); ++i, partial += stride) {
#pragma unroll
        for (int j = 0; j < kScanQuads; j += kScanThreads) {
          if (quad + j < kStateQuads) {
            visit(partial[j], staged[i][threadIdx.x + j], sums[j / kScanThreads]);
          }
        }
      }
    };
    for_each([](float4& partial, float4& x, float4& /*sum*/) {
      cp_async_128(shared_address(&x), &partial, sizeof(x));
    });
    cp_async_commit();
    cp_async_wait<0>();
    for_each([](float4& partial, const float4& x, float4& sum) {
      partial = sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    });
  }
}

}  // namespace longwave::based
