// The elementwise kernels before and after the main backward kernel.
#pragma once

#include "based/chunk/work_tile.cuh"
#include "device/sync.cuh"

namespace longwave::based {

inline constexpr int kTokenwiseThreads = 256;
/// The lanes that share a token.
inline constexpr int kTokenLanes = 8;
inline constexpr int kTokensAtOnce = kTokenwiseThreads / kTokenLanes;
inline constexpr int kThreadTokens = kChunk / kTokensAtOnce;

/// A block's 128 tokens of one head.
struct TokenBlock {
  int batch;
  int head;
  int first;

  static constexpr unsigned count(const Params& params) {
    return params.batch * params.heads * ceil_div(params.groups.sequences.tokens, kChunk);
  }

  __device__ explicit TokenBlock(const Params& params) {
    const unsigned chunks = ceil_div(params.groups.sequences.tokens, kChunk);
    const unsigned chunk = blockIdx.x / params.heads;
    batch = static_cast<int>(chunk / chunks);
    head = static_cast<int>(blockIdx.x % params.heads);
    first = static_cast<int>(chunk % chunks * kChunk + threadIdx.x / kTokenLanes);
  }

  /// The thread's `i`th. It may lie past the end.
  [[nodiscard]] __device__ int token(int i) const { return first + i * kTokensAtOnce; }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kTokenLanes); }
};

struct ForwardResults {
  Params params;
  Strided o;
  Strided denominators;
};

/// Computes the TokenFactors: -d_o . o for each slice, and 1 / denominator.
template <class C>
__global__ void __launch_bounds__(kTokenwiseThreads, 3)
    backward_preprocess(const __grid_constant__ ForwardResults results) {
  using T = typename C::T;
  constexpr int kSliceLanes = C::kSlice / 8;
  const Params& params = results.params;
  pdl_wait_and_launch_dependents();
  const TokenBlock block(params);
  const int tokens = params.groups.sequences.tokens;
  const int own = block.token(block.lane());
  const bool has_weight = block.lane() < kThreadTokens && own < tokens;
  const float denominator = has_weight && params.use_norm
                                ? *results.denominators.at<float>(block.batch, own, block.head)
                                : 1;
  for (int left = 0; left < params.value_dim; left += 8 * kTokenLanes) {
    const int column = left + 8 * block.lane();
    const int count = params.use_norm ? params.value_dim - column : 0;
    float products[kThreadTokens];
    const auto multiply_rows = [&](int elements) {
#pragma unroll
      for (int i = 0; i < kThreadTokens; ++i) {
        const auto load = [&](const Strided& from) {
          const int token = min(block.token(i), tokens - 1);
          return load_vec8(from.at<T>(block.batch, token, block.head) + column, elements);
        };
        products[i] = lane_dot(load(results.o), load(params.directions[1].values));
      }
    };
    // Without branches between them, all loads are in flight at once.
    if (count >= 8) {
      multiply_rows(8);
    } else {
      multiply_rows(count);
    }
#pragma unroll
    for (int i = 0; i < kThreadTokens; ++i) {
      const float offset = -sum_over_lanes<kSliceLanes>(products[i]);
      if (block.lane() % kSliceLanes == 0 && column < params.value_dim && block.token(i) < tokens) {
        *params.offsets.at<float>(block.batch, block.token(i),
                                  block.head * params.slices + column / C::kSlice) = offset;
      }
    }
  }
  if (has_weight) {
    *params.weights.at<float>(block.batch, own, block.head) = 1 / denominator;
  }
}

/// Adds the other slices' partial results for d_q or d_k to the first's. The grid is (token blocks,
/// 2).
template <class C>
__global__ void __launch_bounds__(kTokenwiseThreads)
    reduce_key_gradients(const __grid_constant__ Params params) {
  using T = typename C::T;
  constexpr int kPairs = kThreadTokens * C::kKeyFrags;
  const Direction& direction = params.directions[blockIdx.y];
  const TokenBlock block(params);
  /// Calls `visit(i, pair, whether its second element exists)` for the thread's pairs of channels.
  const auto for_each_pair = [&](const MutableStrided& tensor, int head, auto visit) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int token = block.token(i / C::kKeyFrags);
      const int column = i % C::kKeyFrags * kFrag + 2 * block.lane();
      if (token < params.groups.sequences.tokens && column < params.key_dim) {
        visit(i, tensor.at<T>(block.batch, token, head) + column, column + 1 < params.key_dim);
      }
    }
  };
  float2 sums[kPairs] = {};
  pdl_wait();
  for (int slice = 0; slice < params.slices; ++slice) {
    Pair loaded[kPairs] = {};
    for_each_pair(slice == 0 ? direction.key_gradient : direction.partial_key_gradients,
                  slice == 0 ? block.head : block.head * (params.slices - 1) + slice - 1,
                  [&](int i, const T* pair, bool is_whole) {
                    loaded[i] = is_whole ? *reinterpret_cast<const Pair*>(pair)
                                         : *reinterpret_cast<const std::uint16_t*>(pair);
                  });
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      sums[i].x += unpack<T>(loaded[i]).x;
      sums[i].y += unpack<T>(loaded[i]).y;
    }
  }
  for_each_pair(direction.key_gradient, block.head, [&](int i, T* pair, bool is_whole) {
    if (is_whole) {
      *reinterpret_cast<Pair*>(pair) = pack<T>(sums[i].x, sums[i].y);
    } else {
      pair[0] = static_cast<T>(sums[i].x);
    }
  });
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
