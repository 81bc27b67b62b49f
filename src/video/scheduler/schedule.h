#pragma once

#include "longwave/tensor.h"
#include "video/plan.h"
#include "video/scheduler/tile_scheduler.h"

namespace longwave {
class GpuCall;
}

namespace longwave::video {

/// A schedule in device memory, with the sizes that it rests on.
struct Schedule {
  int batch;
  int query_tiles;
  int output_tiles_per_request;
  int tiles_per_frame;
  int new_tiles;
  int* frames;  ///< Request::frames, in the order of the batch
  Request* requests;
  Partition* partition;
  SplitPoint* splits;
  /// Zeros, for counting the finished pieces of the item that each block leaves unfinished: one for
  /// each 16 queries.
  int* counters;
  unsigned* spare_zero;

  [[nodiscard]] constexpr Workload workload() const {
    return {{requests, static_cast<std::size_t>(batch)}, output_tiles_per_request};
  }
};

struct History {
  TensorView table;
  TensorView counts;
  std::int64_t slots;
  std::int64_t frame_tokens;
};

/// Launches the kernel that checks counts and slots, and schedules the work that they ask for.
Schedule make_schedule(const TensorView& q, const History& history, const Tiling& tiling,
                       GpuCall& call);

}  // namespace longwave::video
