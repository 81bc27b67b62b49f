// The scan that turns partial states in the workspace into prefix states. sm90/cluster_scan.cuh has
// the one for partial states in a cluster's shared memory.
#pragma once

#include "based/chunk/work_tile.cuh"
#include "device/sync.cuh"

namespace longwave::based {

inline constexpr int kScanThreads = 128;

/// Replaces the partial states of one sequence by their inclusive sums, a float4 a thread. The grid
/// is (sequences x state kinds x head slices, parts of a state).
template <class Arch, int Quads>
__global__ void __launch_bounds__(kScanThreads) prefix_scan(const __grid_constant__ Params params) {
  constexpr int kLoadsInFlight = 12;
  pdl_launch_dependents();
  const unsigned scans = params.state_kinds * params.head_slices();
  const unsigned quad = blockIdx.y * kScanThreads + threadIdx.x;
  const Span span = params.groups.sequences[static_cast<int>(blockIdx.x / scans)];
  const std::size_t stride = std::size_t{scans} * Quads;
  float4* partials = static_cast<float4*>(params.partial_states) +
                     params.groups.first_partial_state(span) * stride +
                     std::size_t{blockIdx.x % scans} * Quads + quad;
  float4 sum{};
  pdl_wait();
  for (int left = quad < Quads ? params.groups.count(span.length) - 1 : 0; left > 0;
       left -= kLoadsInFlight, partials += kLoadsInFlight * stride) {
    float4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (i < left) {
        loaded[i] = partials[i * stride];
      }
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      sum = sum + loaded[i];
      if (i < left) {
        partials[i * stride] = sum;
      }
    }
  }
}

}  // namespace longwave::based
