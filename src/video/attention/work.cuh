// Work items of the forward and dQ kernels on either architecture: where their queries and key
// tiles are, and their stream-K fixup.
#pragma once

#include <numbers>

#include "common/views.h"
#include "device/global.cuh"
#include "video/attention/softmax.cuh"
#include "video/attention/stream_k_merge.cuh"
#include "video/scheduler/schedule.h"

namespace longwave::video {

/// A tensor ([outer,] batch, token, head, column).
template <class Void>
struct BasicTokens {
  BasicStrided<Void> inner;
  std::int64_t outer_stride = 0;

  BasicTokens() = default;
  explicit BasicTokens(const BasicTensorView<Void>& view)
      : inner(view.rank == kMaxRank ? longwave::at(view, 0) : view),
        outer_stride(view.rank == kMaxRank && view.shape[0] > 1 ? view.strides[0] : 0) {}

  template <class T>
  __device__ auto* at(const TileOrigin& origin) const {
    return inner.template at<T>(origin.batch, origin.token, origin.head) +
           origin.outer * outer_stride;
  }
  [[nodiscard]] __device__ std::int64_t token_stride() const { return inner.strides[1]; }
};

using Tokens = BasicTokens<const void>;
using MutableTokens = BasicTokens<void>;

struct Problem {
  Schedule schedule;
  Strided table;
  Strided bias;  ///< may be null
  void* partials;
  int queries;
  int frame_tokens;
  int heads;
  int head_dim;

  /// A cached frame's bias, in base 2.
  [[nodiscard]] __device__ float bias_of(int request, int frame) const {
    return bias.data == nullptr ? 0
                                : *bias.at<float>(request, frame) * std::numbers::log2e_v<float>;
  }
};

/// Where a tile of keys lies: in the new chunk, or in a slot of the request's pool.
struct KeyLocation {
  bool cached;
  TileOrigin origin;
  KeyTileInfo tile;
};

/// A work item, with the coordinates of its output tile.
struct QueryWork {
  WorkItem item;
  int request;
  int head;
  int first_query;
  int frames;  ///< negative for a bad request

  __device__ static QueryWork of(const Schedule& schedule, const WorkItem& item, int tile_queries) {
    const Request request = schedule.workload().request_of(item.output_tile);
    return {item, request.index,
            item.output_tile % schedule.output_tiles_per_request / schedule.query_tiles,
            item.output_tile % schedule.query_tiles * tile_queries, request.frames};
  }

  [[nodiscard]] __device__ TileOrigin queries(int skipped) const {
    return {.batch = request, .token = first_query + skipped, .head = head};
  }

  /// The key tile of mainloop iteration `step`, looked up in the frame table.
  [[nodiscard]] __device__ KeyLocation keys(const Problem& problem, int step, int tile_keys) const {
    const int tile = item.key_tile(step);
    const int per_frame = problem.schedule.tiles_per_frame;
    const int frame = min(tile / per_frame, max(frames, 0));
    const int token = (tile - frame * per_frame) * tile_keys;
    if (frame >= frames) {
      return {
          false, {.batch = request, .token = token, .head = head}, {problem.queries - token, 0}};
    }
    return {true,
            {request, *problem.table.at<int>(request, frame), token, head},
            {problem.frame_tokens - token, problem.bias_of(request, frame)}};
  }

  /// If the output tile is split, runs the stream-K merge on group `row_frag` of its `RowFrags`
  /// groups of 16 rows. Returns whether these rows are finished, and so the caller runs the
  /// epilogue.
  template <int RowFrags, int Frags>
  __device__ bool stream_k_fixup(const Problem& problem, int row_frag, Accumulator (&acc)[Frags],
                                 OnlineSoftmax& softmax) const {
    return item.first_block == item.last_block ||
           stream_k_merge<RowFrags>(acc, softmax, item,
                                    static_cast<PartialResult<Frags>*>(problem.partials) + row_frag,
                                    problem.schedule.counters + row_frag);
  }
};

__device__ inline TileScheduler make_tile_scheduler(const Schedule& schedule) {
  return {schedule.workload(), *schedule.partition, schedule.splits, static_cast<int>(blockIdx.x)};
}

}  // namespace longwave::video
