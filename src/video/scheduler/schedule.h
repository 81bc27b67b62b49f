#pragma once

#include "longwave/tensor.h"
#include "video/plan.h"
#include "video/scheduler/tile_scheduler.h"

namespace longwave {
class GpuCall;
}

namespace longwave::video {

/// The tile scheduler's input. `make_schedule` fills the arrays, which are in device memory.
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
  /// The stream-K merge's counts of stored partial results, zeroed: one for each 16 queries of the
  /// split output tile that each block begins.
  int* counters;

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

/// Queues the kernel that checks the frame counts and slots and builds the schedule. The host never
/// reads the counts, so a captured graph stays balanced as the cache fills.
Schedule make_schedule(const TensorView& q, const History& history, const Tiling& tiling,
                       GpuCall& call);

}  // namespace longwave::video
