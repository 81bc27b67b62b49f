// The steps of the backward pass that take each token and head alone.
#pragma once

#include "based/portable/work.cuh"
#include "device/sync.cuh"

namespace longwave::based {

inline constexpr int kTokenwiseThreads = 256;
/// The lanes that share a token and head.
inline constexpr int kTokenLanes = 8;

struct TokenHead {
  std::int64_t number;  ///< in the order (B, T, heads); past the end, the last again
  bool exists;
  int batch;
  int token;
  int head;
  int lane = static_cast<int>(threadIdx.x % kTokenLanes);

  __device__ explicit TokenHead(const Params& params)
      : number((std::int64_t{blockIdx.x} * kTokenwiseThreads + threadIdx.x) / kTokenLanes),
        exists(number < params.token_heads()) {
    number = exists ? number : params.token_heads() - 1;
    const std::int64_t row = number / params.heads;
    head = static_cast<int>(number - row * params.heads);
    batch = static_cast<int>(row / params.groups.sequences.tokens);
    token = static_cast<int>(row % params.groups.sequences.tokens);
  }
};

struct ForwardResults {
  Params params;
  Strided o;
  Strided denominators;
};

/// Writes what TokenFactors holds.
template <class T>
__global__ void __launch_bounds__(kTokenwiseThreads)
    find_token_factors(const __grid_constant__ ForwardResults results) {
  const Params& params = results.params;
  release_next_kernel();
  const TokenHead at(params);
  float weight = 1;
  float dot = 0;
  if (params.use_norm) {
    weight = 1 / *results.denominators.at<float>(at.batch, at.token, at.head);
    const T* o = results.o.at<T>(at.batch, at.token, at.head);
    const T* d_o = params.directions[1].values.at<T>(at.batch, at.token, at.head);
    int column = 8 * at.lane;
    for (; column + 8 <= params.value_dim; column += 8 * kTokenLanes) {
      const uint4 a = *reinterpret_cast<const uint4*>(o + column);
      const uint4 b = *reinterpret_cast<const uint4*>(d_o + column);
      const Accumulator products = widen<T>({a.x, a.y, a.z, a.w}) * widen<T>({b.x, b.y, b.z, b.w});
      for (const float product : products.x) {
        dot += product;
      }
    }
    for (; column < params.value_dim; ++column) {
      dot += static_cast<float>(o[column]) * static_cast<float>(d_o[column]);
    }
    dot = row_sum(dot + __shfl_xor_sync(kAllLanes, dot, 4));
  }
  if (at.exists && at.lane == 0) {
    const std::int64_t row = std::int64_t{at.batch} * params.heads + at.head;
    float* factors = params.token_factors + row * params.groups.sequences.tokens + at.token;
    factors[0] = weight;
    factors[params.token_heads()] = -dot;
  }
}

/// Sums d_q and d_k over the slices of the values. The grid is (tokens and heads, 2).
template <class T>
__global__ void __launch_bounds__(kTokenwiseThreads)
    sum_key_partials(const __grid_constant__ Params params) {
  const TokenHead at(params);
  const int column = 2 * at.lane;
  wait_for_previous_kernel();
  if (!at.exists || column >= params.key_dim) {
    return;
  }
  float2 sum{0, 0};
  for (int slice = 0; slice < params.slices; ++slice) {
    const std::int64_t row =
        (blockIdx.y * params.slices + slice) * params.token_heads() + at.number;
    const float2 part = *reinterpret_cast<const float2*>(params.key_partials +
                                                         row * params.partial_width() + column);
    sum = {sum.x + part.x, sum.y + part.y};
  }
  T* result = params.keys_out[blockIdx.y].template at<T>(at.batch, at.token, at.head);
  if (column + 1 < params.key_dim) {
    *reinterpret_cast<Pair*>(result + column) = pack<T>(sum.x, sum.y);
  } else {
    result[column] = static_cast<T>(sum.x);
  }
}

}  // namespace longwave::based
