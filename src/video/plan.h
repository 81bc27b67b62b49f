#pragma once

#include "longwave/video.h"
#include "video/schedule.h"

namespace longwave {
class GpuCall;
}

namespace longwave::video {

/// How a kernel cuts up its problem.
struct Tiling {
  int queries;  ///< of an item
  int keys;     ///< of a key tile, which never spans two frames
  int blocks;
  int counters_per_block;
};

/// A schedule in device memory, with the sizes that it rests on.
struct Plan {
  int batch;
  int query_tiles;
  int items_per_request;
  int tiles_per_frame;
  int new_tiles;
  Request* requests;
  Deal* deal;
  Cut* cuts;
  /// Zeros, for counting the finished pieces of the item that each block leaves unfinished.
  int* counters;

  [[nodiscard]] constexpr Workload workload() const {
    return {{requests, static_cast<std::size_t>(batch)}, items_per_request};
  }
};

/// Launches the kernel that checks counts and slots, and schedules the work that they ask for.
Plan make_plan(const VideoAttentionArgs& args, const Tiling& tiling, GpuCall& call);

}  // namespace longwave::video
