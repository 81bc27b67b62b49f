// How the recurrent kernels load a tile of tokens: the short vectors go to shared memory, and each
// thread's column of the values to its registers.
#pragma once

#include <cstdint>

#include "based/passes.cuh"

namespace longwave::based::passes {

inline constexpr int kStageTokens = 12;  ///< tokens between barriers; more would spill registers
inline constexpr int kQuad = 4;
inline constexpr int kShortVector = kWarpThreads + kQuad;  ///< x, padded with zeros

/// Up to kChunk tokens of one head, in the order of the pass.
struct TokenTile {
  TokenIndex first;
  int direction;
  int count;

  __device__ TokenTile(const Pass& pass, const Span& span, int head, int done)
      : first{span.batch, span.first + (pass.for_keys ? span.length - 1 - done : done), head},
        direction(pass.for_keys ? -1 : 1),
        count(min(span.length - done, kStageTokens)) {}

  __device__ TokenIndex operator[](int t) const {
    return {first.batch, first.token + direction * t, first.head};
  }
};

/// One column of a chunk's values, in registers; zero past their edge.
template <class T>
struct ValueColumn {
  T values[kStageTokens] = {};

  __device__ ValueColumn(const Pass& pass, const Side& side, const TokenTile& tile, int column) {
    const T* from = side.values.at<T>(tile.first, column);
    const std::int64_t step = tile.direction * side.values.token_stride();
#pragma unroll
    for (int t = 0; t < kStageTokens; ++t, from += step) {
      if (t < tile.count && column < pass.value_dim) {
        values[t] = *from;
      }
    }
  }

  __device__ float operator[](int t) const { return static_cast<float>(values[t]); }
};

/// One side of a token, without its values.
struct StagedSide {
  alignas(16) float x[kShortVector];
  Factors factors;

  /// Each lane of a warp stores one element of x after the first.
  __device__ void store(float element, Factors token_factors) {
    const int lane = lane_index();
    x[1 + lane] = element;
    if (lane == 0) {
      x[0] = 1;
      factors = token_factors;
    } else if (lane < kQuad) {
      x[kWarpThreads + lane] = 0;
    }
  }
};

struct StagedToken {
  StagedSide target, source;
};

__device__ inline int warp_count() { return static_cast<int>(blockDim.x / kWarpThreads); }

/// The block's warps take the tokens in turn. A barrier must follow.
template <class T>
__device__ void stage(const Pass& pass, const TokenTile& tile,
                      StagedToken (&tokens)[kStageTokens]) {
  for (int t = warp_index(); t < tile.count; t += warp_count()) {
    T target{};
    T source{};
    if (lane_index() < pass.key_dim) {
      target = *pass.target.keys.at<T>(tile[t], lane_index());
      source = *pass.source.keys.at<T>(tile[t], lane_index());
    }
    const Factors target_factors = pass.target.factors(tile[t]);
    const Factors source_factors = pass.source.factors(tile[t]);
    tokens[t].target.store(pass.target.scale * static_cast<float>(target), target_factors);
    tokens[t].source.store(pass.source.scale * static_cast<float>(source), source_factors);
  }
}

}  // namespace longwave::based::passes
