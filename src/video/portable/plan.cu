#include <limits>

#include "device/numeric.cuh"
#include "device/strided.h"
#include "device/sync.cuh"
#include "runtime/gpu_call.h"
#include "video/plan.h"

namespace longwave::video {
namespace {

using namespace device;

constexpr int kThreads = 256;

struct Params {
  Plan plan;
  Tiling tiling;
  Strided table;
  Strided counts;
  int table_width;
  int slots;
  int* frames;  ///< scratch: Request::frames in the order of the batch
};

/// The request's count, or -1 if it or a slot that it covers is out of range. One warp's work.
__device__ int checked_frames(const Params& params, int request) {
  const int count = *params.counts.at<int>(request);
  bool bad = count < 0 || count > params.table_width;
  for (int frame = lane_index(); frame < params.table_width; frame += kWarpThreads) {
    const int slot = *params.table.at<int>(request, frame);
    bad |= frame < count && (slot < 0 || slot >= params.slots);
  }
  return __any_sync(kAllLanes, bad) ? -1 : count;
}

__global__ void __launch_bounds__(kThreads) plan_video(const Params params) {
  release_next_kernel();
  const Plan& plan = params.plan;
  const int thread = static_cast<int>(threadIdx.x);
  for (int request = warp_index(); request < plan.batch; request += kThreads / kWarpThreads) {
    const int frames = checked_frames(params, request);
    if (lane_index() == 0) {
      params.frames[request] = frames;
    }
  }
  for (int i = thread; i < params.tiling.blocks * params.tiling.counters_per_block; i += kThreads) {
    plan.counters[i] = 0;
  }
  __syncthreads();

  for (int request = thread; request < plan.batch; request += kThreads) {
    const int frames = params.frames[request];
    int rank = 0;
    for (int other = 0; other < plan.batch; ++other) {
      rank += params.frames[other] > frames || (params.frames[other] == frames && other < request);
    }
    plan.requests[rank] = {request, frames, max(frames, 0) * plan.tiles_per_frame + plan.new_tiles};
  }
  __syncthreads();

  const Workload workload = plan.workload();
  const Deal deal = workload.deal(params.tiling.blocks);
  for (int block = thread; block <= params.tiling.blocks; block += kThreads) {
    plan.cuts[block] = workload.cut(deal, block);
  }
  if (thread == 0) {
    *plan.deal = deal;
  }
}

}  // namespace

Plan make_plan(const VideoAttentionArgs& args, const Tiling& tiling, GpuCall& call) {
  const auto [batch, queries, heads, head_dim, unused] = args.q.shape;
  const std::int64_t table_width = args.frame_table.shape[1];
  const std::int64_t query_tiles = ceil_div(queries, tiling.queries);
  constexpr std::int64_t kMostIndexed = std::numeric_limits<int>::max() / 2;
  if (batch * heads * query_tiles > kMostIndexed ||
      table_width * args.frame_tokens + queries > kMostIndexed) {
    throw Unsupported(
        "video attention on a GPU takes at most 2^30 keys a request, and as many tiles");
  }
  const Plan plan{
      .batch = static_cast<int>(batch),
      .query_tiles = static_cast<int>(query_tiles),
      .items_per_request = static_cast<int>(heads * query_tiles),
      .tiles_per_frame = static_cast<int>(ceil_div(args.frame_tokens, tiling.keys)),
      .new_tiles = static_cast<int>(ceil_div(queries, tiling.keys)),
      .requests = call.allocate<Request>(batch),
      .deal = call.allocate<Deal>(1),
      .cuts = call.allocate<Cut>(tiling.blocks + 1),
      .counters = call.allocate<int>(std::size_t{1} * tiling.blocks * tiling.counters_per_block),
  };
  call.launch(plan_video, {.grid = 1, .threads = kThreads},
              Params{.plan = plan,
                     .tiling = tiling,
                     .table = Strided(args.frame_table),
                     .counts = Strided(args.cache_frames),
                     .table_width = static_cast<int>(table_width),
                     .slots = static_cast<int>(args.k_cache.shape[args.k_cache.rank - 4]),
                     .frames = call.allocate<int>(batch)});
  return plan;
}

}  // namespace longwave::video
