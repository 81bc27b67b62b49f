// The last kernels of the backward pass, which add the partial results of gradients.cuh.
#pragma once

#include "comba/chunk/gradients.cuh"
#include "device/channels.cuh"

namespace longwave::comba {

inline constexpr int kReduceThreads = 256;

struct ReduceParams {
  GradientParams parts;
  MutableStrided d_keys[kRoles];
  MutableStrided d_v;
  MutableFloatTensor d_g;
  int batch;
  int tokens;
};

/// Whether a token exists, and lies in a sequence.
__device__ inline bool is_used(const ReduceParams& params, const TokenIndex& at) {
  const Sequences& sequences = params.parts.chunks().sequences;
  return at.batch < params.batch &&
         (!sequences.packed() || at.token < sequences.bounds[sequences.count]);
}

/// Sums d_g over the slices, and applies the deferred part of beta to d_v. A thread takes a token
/// and value head.
template <class Arch, class T>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_gate_gradients(const __grid_constant__ ReduceParams params) {
  const GradientParams& parts = params.parts;
  const TokenIndex at = TokenIndex::of(std::int64_t{blockIdx.x} * kReduceThreads + threadIdx.x,
                                       params.tokens, parts.heads);
  if (!is_used(params, at)) {
    return;
  }
  const float beta = parts.beta.convert<T>(parts.beta.load(at.batch, at.token, at.head));
  if (parts.slices > 1) {
    const float* d_g = parts.d_g.values.at<float>(at.batch, at.token, at.head * parts.slices);
    float sum = 0;
    for (int slice = 0; slice < parts.slices; ++slice) {
      sum += d_g[slice];
    }
    params.d_g.store<T>(at.batch, at.token, at.head, sum);
  }
  apply_deferred_beta(params.d_v.at<T>(at.batch, at.token, at.head), parts.value_dim, beta);
}

/// Sums a gradient of keys over the value heads that share them, and ends the chain rule of l2norm
/// where the keys were sliced. A warp takes a token and key head; the grid's second axis is the
/// role.
template <class Arch, class T>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_key_gradients(const __grid_constant__ ReduceParams params) {
  const GradientParams& parts = params.parts;
  const TokenIndex at =
      TokenIndex::of(std::int64_t{blockIdx.x} * (kReduceThreads / kWarpThreads) + warp_index(),
                     params.tokens, parts.heads / parts.heads_per_key);
  if (!is_used(params, at)) {
    return;
  }
  const int key = 8 * lane_index();
  const int count = parts.key_dim - key;
  Accumulator sum{};
  for (int head = at.head * parts.heads_per_key; head < (at.head + 1) * parts.heads_per_key;
       ++head) {
    sum = sum + load_vec8(parts.d_keys[blockIdx.y].at<T>(at.batch, at.token, head) + key, count);
  }
  if (parts.l2norm && parts.slices > 1) {
    const Accumulator x =
        load_vec8(parts.raw_keys[blockIdx.y].at<T>(at.batch, at.token, at.head) + key, count);
    sum = sum + x * (-sum_over_lanes(lane_dot(x, sum)) /
                     (sum_over_lanes(lane_dot(x, x)) + kL2NormEpsilon));
  }
  store_vec8(params.d_keys[blockIdx.y].at<T>(at.batch, at.token, at.head) + key, count, sum);
}

}  // namespace longwave::comba
