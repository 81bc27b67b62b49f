// The elementwise kernels before and after the main backward kernel.
#pragma once

#include "based/chunk/work_tile.cuh"
#include "device/channels.cuh"
#include "device/sync.cuh"

namespace longwave::based {

inline constexpr int kTokenwiseThreads = 256;
/// The lanes that share a token and head.
inline constexpr int kTokenLanes = 8;

/// The thread's token and head, clamped to the last one.
struct TokenHead : TokenIndex {
  bool exists;
  int lane = static_cast<int>(threadIdx.x % kTokenLanes);

  __device__ static TokenHead of(const Params& params) {
    const auto index = (std::int64_t{blockIdx.x} * kTokenwiseThreads + threadIdx.x) / kTokenLanes;
    const std::int64_t last = params.token_heads() - 1;
    return {TokenIndex::of(std::min(index, last), params.groups.sequences.tokens, params.heads),
            index <= last};
  }
};

struct ForwardResults {
  Params params;
  Strided o;
  Strided denominators;
};

/// Computes the TokenFactors: -d_o . o for each slice, and 1 / denominator.
template <class Arch, class T>
__global__ void __launch_bounds__(kTokenwiseThreads)
    backward_preprocess(const __grid_constant__ ForwardResults results) {
  const Params& params = results.params;
  pdl_launch_dependents();
  const auto at = TokenHead::of(params);
  const std::int64_t row = std::int64_t{at.batch} * params.heads + at.head;
  float* factor = params.token_factors + row * params.groups.sequences.tokens + at.token;
  const auto write = [&](float x) {
    if (at.exists && at.lane == 0) {
      *factor = x;
    }
    factor += params.token_heads();
  };
  const T* o = results.o.at<T>(at.batch, at.token, at.head);
  const T* d_o = params.directions[1].values.at<T>(at.batch, at.token, at.head);
  const float denominator =
      params.use_norm ? *results.denominators.at<float>(at.batch, at.token, at.head) : 1;
  for (int slice = 0; slice < params.slices; ++slice) {
    const int column = kSlice * slice + 8 * at.lane;
    const int count = params.use_norm ? params.value_dim - column : 0;
    write(-sum_over_lanes<kTokenLanes>(
        lane_dot(load_vec8(o + column, count), load_vec8(d_o + column, count))));
  }
  write(1 / denominator);
}

struct KeyGradients {
  Params params;
  MutableStrided sums[2];
};

/// Adds up the slices' partial results for d_q and d_k. The grid is (tokens x heads, 2).
template <class Arch, class T>
__global__ void __launch_bounds__(kTokenwiseThreads, 4)
    reduce_key_gradients(const __grid_constant__ KeyGradients gradients) {
  const Params& params = gradients.params;
  const auto at = TokenHead::of(params);
  const int column = 2 * at.lane;
  pdl_wait();
  if (!at.exists || column >= params.key_dim) {
    return;
  }
  float2 sum{0, 0};
  for (int head_slice = at.head * params.slices; head_slice < (at.head + 1) * params.slices;
       ++head_slice) {
    const T* row = params.keys_out[blockIdx.y].template at<T>(at.batch, at.token, head_slice);
    const float2 partial = unpack<T>(*reinterpret_cast<const Pair*>(row + column));
    sum = {sum.x + partial.x, sum.y + partial.y};
  }
  T* result = gradients.sums[blockIdx.y].template at<T>(at.batch, at.token, at.head);
  if (column + 1 < params.key_dim) {
    *reinterpret_cast<Pair*>(result + column) = pack<T>(sum.x, sum.y);
  } else {
    result[column] = static_cast<T>(sum.x);
  }
}

struct TotalGradients {
  MutableStrided partials;
  MutableStrided sums;
  int slices;
};

/// Sums the last column of the initial states' gradients over the slices. The grid is (sequences,
/// heads), and a thread takes a row.
template <class Arch>
__global__ void reduce_total_gradients(const TotalGradients totals) {
  float sum = 0;
  for (int slice = 0; slice < totals.slices; ++slice) {
    sum += *totals.partials.at<float>(blockIdx.x, blockIdx.y * totals.slices + slice, threadIdx.x);
  }
  *totals.sums.at<float>(blockIdx.x, blockIdx.y, threadIdx.x) = sum;
}

}  // namespace longwave::based
