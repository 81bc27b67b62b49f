#include <limits>

#include "common/strided.h"
#include "device/numeric.cuh"
#include "device/sync.cuh"
#include "longwave/errors.h"
#include "runtime/gpu_call.h"
#include "video/scheduler/schedule.h"

namespace longwave::video {
namespace {

constexpr int kThreads = 256;

struct Params {
  Schedule schedule;
  Tiling tiling;
  Strided table;
  Strided counts;
  int table_width;
  int slots;
};

/// The request's frame count, or -1 if it or a slot that it covers is out of range. Called by a
/// whole warp.
__device__ int checked_frames(const Params& params, int request) {
  const int count = *params.counts.at<int>(request);
  bool bad = count < 0 || count > params.table_width;
  for (int frame = lane_index(); frame < params.table_width; frame += kWarpThreads) {
    const int slot = *params.table.at<int>(request, frame);
    bad |= frame < count && (slot < 0 || slot >= params.slots);
  }
  return __any_sync(kAllLanes, bad) ? -1 : count;
}

/// One block. With PDL, the Hopper forward kernel runs its prologue meanwhile.
__global__ void __launch_bounds__(kThreads) build_schedule(const Params params) {
  pdl_launch_dependents();
  const Schedule& schedule = params.schedule;
  const int thread = static_cast<int>(threadIdx.x);
  for (int request = warp_index(); request < schedule.batch; request += kThreads / kWarpThreads) {
    const int frames = checked_frames(params, request);
    if (lane_index() == 0) {
      schedule.frames[request] = frames;
    }
  }
  for (int i = thread; i < params.tiling.counters(); i += kThreads) {
    schedule.counters[i] = 0;
  }
  __syncthreads();

  for (int request = thread; request < schedule.batch; request += kThreads) {
    const int frames = schedule.frames[request];
    int rank = 0;
    for (int other = 0; other < schedule.batch; ++other) {
      rank +=
          schedule.frames[other] > frames || (schedule.frames[other] == frames && other < request);
    }
    schedule.requests[rank] = {request, frames,
                               max(frames, 0) * schedule.tiles_per_frame + schedule.new_tiles};
  }
  __syncthreads();

  const Workload workload = schedule.workload();
  const Partition partition = workload.partition(params.tiling.blocks);
  for (int block = thread; block <= params.tiling.blocks; block += kThreads) {
    schedule.splits[block] = workload.stream_k_split(partition, block);
  }
  if (thread == 0) {
    *schedule.partition = partition;
  }
}

}  // namespace

Schedule make_schedule(const TensorView& q, const History& history, const Tiling& tiling,
                       GpuCall& call) {
  const auto [batch, queries, heads, head_dim, unused] = q.shape;
  const std::int64_t table_width = history.table.shape[1];
  const std::int64_t query_tiles = ceil_div(queries, tiling.queries);
  constexpr std::int64_t kMaxIndex = std::numeric_limits<int>::max() / 2;
  if (batch * heads * query_tiles > kMaxIndex ||
      table_width * history.frame_tokens + queries > kMaxIndex) {
    throw Unsupported(
        "video attention on a GPU takes at most 2^30 keys a request, and as many tiles");
  }
  const Schedule schedule{
      .batch = static_cast<int>(batch),
      .query_tiles = static_cast<int>(query_tiles),
      .output_tiles_per_request = static_cast<int>(heads * query_tiles),
      .tiles_per_frame = static_cast<int>(ceil_div(history.frame_tokens, tiling.keys)),
      .new_tiles = static_cast<int>(ceil_div(queries, tiling.keys)),
      .frames = call.allocate<int>(batch),
      .requests = call.allocate<Request>(batch),
      .partition = call.allocate<Partition>(1),
      .splits = call.allocate<SplitPoint>(tiling.blocks + 1),
      .counters = call.allocate<int>(tiling.counters()),
  };
  call.launch(build_schedule, {.grid = 1, .threads = kThreads},
              Params{.schedule = schedule,
                     .tiling = tiling,
                     .table = Strided(history.table),
                     .counts = Strided(history.counts),
                     .table_width = static_cast<int>(table_width),
                     .slots = static_cast<int>(history.slots)});
  return schedule;
}

}  // namespace longwave::video
