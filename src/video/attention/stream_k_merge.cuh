// Merging the pieces of an item whose keys several blocks share.
#pragma once

#include "device/global.cuh"
#include "video/attention/softmax.cuh"
#include "video/scheduler/tile_scheduler.h"

namespace longwave::video {

/// One warp's result over some of the keys, not yet divided by its sum.
template <int Blocks>
struct Partial {
  StoredQuad statistics;
  StoredAccumulator output[Blocks];
};

/// Parks this warp's piece. The warp that parks an item's last piece gets true, and the whole item
/// in `output` and `softmax`. Nobody waits, and pieces are summed in the order of their blocks,
/// whichever came last.
///
/// `partials` and `counters` start at this warp's entry, and have `Warps` entries a slot or block.
template <int Warps, int Blocks>
__device__ inline bool merge_pieces(Accumulator (&output)[Blocks], Softmax& softmax,
                                    const Piece& piece, Partial<Blocks>* partials, int* counters) {
  Partial<Blocks>& mine = partials[partial_slot(blockIdx.x, piece.first_block) * Warps];
  mine.statistics.store(
      {softmax.reference.x[0], softmax.reference.x[1], softmax.sum.x[0], softmax.sum.x[1]});
#pragma unroll
  for (int i = 0; i < Blocks; ++i) {
    mine.output[i].store(output[i]);
  }
  __threadfence();
  __syncwarp();
  int parked_before = 0;
  if (lane_index() == 0) {
    parked_before = atomicAdd(&counters[piece.first_block * Warps], 1);
  }
  if (__shfl_sync(kAllLanes, parked_before, 0) != piece.last_block - piece.first_block) {
    return false;
  }
  __threadfence();

  softmax = {};
#pragma unroll
  for (Accumulator& block : output) {
    block = {};
  }
#pragma unroll 1
  for (int block = piece.first_block; block <= piece.last_block; ++block) {
    const Partial<Blocks>& part = partials[partial_slot(block, piece.first_block) * Warps];
    const float4 statistics = part.statistics.load();
    const RowValues reference{statistics.x, statistics.y};
    const RowValues sum{statistics.z, statistics.w};
    RowValues keep;
    RowValues take;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float higher = fmaxf(softmax.reference.x[row], reference.x[row]);
      keep.x[row] = fast_exp2(softmax.reference.x[row] - higher);
      take.x[row] = fast_exp2(reference.x[row] - higher);
      softmax.reference.x[row] = higher;
      softmax.sum.x[row] = softmax.sum.x[row] * keep.x[row] + sum.x[row] * take.x[row];
    }
#pragma unroll
    for (int i = 0; i < Blocks; ++i) {
      const Accumulator more = part.output[i].load();
      output[i] = generate([&](int e) { return output[i].x[e] * keep[e] + more.x[e] * take[e]; });
    }
  }
  return true;
}

}  // namespace longwave::video
