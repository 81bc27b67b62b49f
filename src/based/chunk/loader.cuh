// The consumers' cp.async loads.
#pragma once

#include "based/chunk/work_tile.cuh"
#include "device/cp_async.cuh"
#include "device/sync.cuh"

namespace longwave::based {

/// By all consumer threads. The first pass needs no targets.
template <class C, bool Backwards>
__device__ __forceinline__ void load_tiles(ChunkStage<C>& stage, const WorkTile<C, Backwards>& work,
                                           int chunk, bool with_targets) {
  const unsigned thread = opaque(static_cast<int>(threadIdx.x)) & (kConsumerThreads - 1);
  const auto load_all = [&](int rows, int key_dim, int values) {
    const auto load = [&]<class T, int Columns>(Tile<T, kChunk, Columns>& tile,
                                                const GroupRows<const T>& from, int columns) {
      constexpr int kVectors = Columns / 8;
      const GroupRows<const T> source = from;
      cp_async_own<kConsumerThreads>(
          tile, source[chunk * kChunk + thread / kVectors] + thread % kVectors * 8, source.stride,
          rows, columns, static_cast<int>(thread));
    };
    load(stage.keys, work.rows.keys, key_dim);
    load(stage.values, work.rows.values, values);
    if (with_targets) {
      load(stage.target_keys, work.rows.target_keys, key_dim);
    }
  };
  const int rows = work.tokens_from(chunk);
  if (rows >= kChunk && work.params.key_dim == C::kKeyDim && work.values == C::kSlice) {
    load_all(kChunk, C::kKeyDim, C::kSlice);
  } else {
    load_all(rows, work.params.key_dim, work.values);
  }
}

/// By all consumer threads. It waits for `backward_preprocess`.
template <class C, bool Backwards>
__device__ void load_factors(TokenFactors& factors, const WorkTile<C, Backwards>& work, int chunk) {
  const unsigned thread = opaque(static_cast<int>(threadIdx.x));
  const int token = static_cast<int>(thread % kChunk);
  const bool is_weight = thread < kChunk;
  pdl_wait();
  cp_async((is_weight ? factors.weights : factors.offsets)[token],
           (is_weight ? work.rows.weights : work.rows.offsets)[chunk * kChunk + token],
           token < work.tokens_from(chunk));
}

/// By one warp: the targets' values, from row `top` on.
template <class C, bool Backwards>
__device__ void load_target_values(RowTile<C>& tile, const WorkTile<C, Backwards>& work, int chunk,
                                   int top) {
  const auto source = work.rows.target_values;
  cp_async<kWarpThreads>(tile, source[chunk * kChunk + top], source.stride,
                         work.tokens_from(chunk) - top, work.values,
                         opaque(lane_index()) & (kWarpThreads - 1));
}

}  // namespace longwave::based
