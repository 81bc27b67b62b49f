// Based as a group-parallel scan, on mma.sync. With features f such that w_ij = f(q_i) . f(k_j),
//
//     o_i = f(q_i) M + sum over the chunk's j <= i of w_ij [v_j 1],   M = sum of f(k_j) [v_j 1]
//
// where M runs over all tokens before the chunk, and the last column is the denominator. A block
// takes one group of chunks of one head, and 64 value columns.
//
//     summarise   the M of each group but the last, alone
//     scan        their running sums, in place and in order
//     replay      each group's outputs, starting from the sum before it
//
// Roles      Five warps load chunks and hold M, a shift each. In `replay`, four more have 32
// queries
//            each. The first has the fewest keys to meet, and so shares its scheduler with two of
//            the five.
// Shared     summarise: four chunks, 80 KB. replay: two chunks and two rounded M, 90 KB.
// Barriers   One for the whole block before each chunk: its data has arrived, M before it is
//            published, and the buffers of the chunk before are free.
#pragma once

#include "based/portable/moments.cuh"
#include "based/portable/queries.cuh"
#include "device/sm80/async_copy.cuh"
#include "device/strided.h"

namespace longwave::based {

struct Params {
  Strided q, k, v;
  MutableStrided o;
  ParkedMoments* summaries;  ///< (groups - 1, columns)
  int length;
  int heads;
  int key_dim;
  int value_dim;
  int slices;
  int columns;  ///< independent scans: B H slices
  Groups groups;
  float scale;
  bool use_norm;
};

/// What one block computes.
template <class T>
struct Work {
  const Params& params;
  int group = static_cast<int>(blockIdx.x) / params.columns;
  int column = static_cast<int>(blockIdx.x) % params.columns;
  int batch = column / params.slices / params.heads;
  int head = column / params.slices % params.heads;
  int first_value = column % params.slices * kSlice;
  int values = min(params.value_dim - first_value, kSlice);
  int chunks = min(params.groups.chunks, ceil_div(params.length - first_token(0), kChunk));

  [[nodiscard]] __device__ int first_token(int chunk) const {
    return (group * params.groups.chunks + chunk) * kChunk;
  }

  template <class AnyTile>
  __device__ void load(AnyTile& tile, const Strided& from, int chunk, int first, int width,
                       int thread) const {
    const int token = first_token(chunk);
    copy_async<kMomentThreads>(tile, from.at<T>(batch, token, head) + first, from.strides[1],
                               params.length - token, width, thread);
  }

  __device__ void load(KeysAndValues<T>& slot, int chunk, int thread) const {
    load(slot.k, params.k, chunk, 0, params.key_dim, thread);
    load(slot.v, params.v, chunk, first_value, values, thread);
  }
};

inline constexpr int kSummaryStages = 4;

template <class T>
struct SummaryShared {
  KeysAndValues<T> slots[kSummaryStages];
};

template <class T>
__global__ void __launch_bounds__(kMomentThreads) summarise(const __grid_constant__ Params params) {
  release_next_kernel();
  auto& shared = shared_memory<SummaryShared<T>>();
  const Work<T> work{params};
  const auto prefetch = [&](int chunk) {
    if (chunk < work.chunks) {
      work.load(shared.slots[chunk % kSummaryStages], chunk, static_cast<int>(threadIdx.x));
    }
    commit_copies();
  };
  for (int chunk = 0; chunk < kSummaryStages - 1; ++chunk) {
    prefetch(chunk);
  }
  Moments<T> moments(warp_index());
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    wait_for_copies<kSummaryStages - 2>();
    __syncthreads();
    prefetch(chunk + kSummaryStages - 1);
    moments.absorb(shared.slots[chunk % kSummaryStages]);
  }
  moments.store(params.summaries[blockIdx.x]);
}

inline constexpr int kScanThreads = 192;
inline constexpr int kScanBlocksPerColumn = sizeof(ParkedMoments) / sizeof(float4) / kScanThreads;
static_assert(sizeof(ParkedMoments) == sizeof(float4) * kScanThreads * kScanBlocksPerColumn);

__global__ void __launch_bounds__(kScanThreads) scan(const __grid_constant__ Params params) {
  constexpr int kLoadsInFlight = 12;
  release_next_kernel();
  const int summaries = params.groups.count - 1;
  const std::size_t stride = std::size_t{gridDim.x} * kScanThreads;
  float4* mine =
      reinterpret_cast<float4*>(params.summaries) + blockIdx.x * kScanThreads + threadIdx.x;
  float4 sum{};
  wait_for_previous_kernel();
  for (int first = 0; first < summaries; first += kLoadsInFlight) {
    float4 x[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      x[i] = __ldcg(mine + min(first + i, summaries - 1) * stride);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      sum = {sum.x + x[i].x, sum.y + x[i].y, sum.z + x[i].z, sum.w + x[i].w};
      if (first + i < summaries) {
        mine[(first + i) * stride] = sum;
      }
    }
  }
}

inline constexpr int kQueryWarps = kChunk / kSpan;
inline constexpr int kReplayThreads = kQueryWarps * kWarpThreads + kMomentThreads;

template <class T>
struct ReplayShared {
  KeyTile<T> q[2];
  KeysAndValues<T> slots[2];
  RoundedMoments<T> before[2];
};

__device__ inline void begin_chunk() { NamedBarrier{0, kReplayThreads}.arrive_and_wait(); }

template <class T>
__device__ void carry_moments(const Work<T>& work, ReplayShared<T>& shared, int shift) {
  const Params& params = work.params;
  const NamedBarrier all_shifts{1, kMomentThreads};
  const auto prefetch = [&](int chunk) {
    const int thread = shift * kWarpThreads + lane_index();
    work.load(shared.q[chunk % 2], params.q, chunk, 0, params.key_dim, thread);
    work.load(shared.slots[chunk % 2], chunk, thread);
    commit_copies();
  };
  prefetch(0);
  Moments<T> moments(shift);
  if (work.group > 0) {
    wait_for_previous_kernel();
    moments.load(params.summaries[blockIdx.x - params.columns]);
    moments.publish(shared.before[0], params.scale, all_shifts);
  }
  for (int chunk = 0;; ++chunk) {
    wait_for_copies<0>();
    begin_chunk();
    if (chunk + 1 == work.chunks) {
      break;
    }
    prefetch(chunk + 1);
    moments.absorb(shared.slots[chunk % 2]);
    moments.publish(shared.before[(chunk + 1) % 2], params.scale, all_shifts);
  }
}

template <class T>
__device__ void answer_queries(const Work<T>& work, const ReplayShared<T>& shared, int warp) {
  const Params& params = work.params;
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const int token = work.first_token(chunk);
    const KeysAndValues<T>& slot = shared.slots[chunk % 2];
    begin_chunk();
    Queries<T> queries(shared.q[chunk % 2], slot.k, kSpan * warp, params.scale);
    if (token > 0) {
      queries.add_history(shared.before[chunk % 2]);
    }
    queries.add_chunk(slot);
    queries.store(params.o.at<T>(work.batch, token, work.head) + work.first_value,
                  params.o.strides[1], params.length - token, work.values, params.use_norm);
  }
}

template <class T>
__global__ void __launch_bounds__(kReplayThreads, 1) replay(const __grid_constant__ Params params) {
  auto& shared = shared_memory<ReplayShared<T>>();
  const Work<T> work{params};
  if (const int warp = warp_index(); warp < kQueryWarps) {
    answer_queries(work, shared, warp);
  } else {
    carry_moments(work, shared, warp - kQueryWarps);
  }
}

}  // namespace longwave::based
