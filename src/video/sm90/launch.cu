#include <algorithm>
#include <cmath>

#include "runtime/gpu_call.h"
#include "runtime/tensor_map.h"
#include "video/sm90/kernel.cuh"
#include "video/sm90/launch.h"

namespace longwave::video::sm90 {
namespace {

template <class C>
void launch_with(const VideoAttentionArgs& args, GpuCall& call) {
  const int blocks = call.device().multiprocessors;
  const Plan plan = make_plan(args, {C::kQueries, C::kKeys, blocks, C::kWarps}, call);
  auto* partials = call.allocate<typename C::Partial>(std::size_t{2} * blocks * C::kWarps);
  if (call.measuring()) {
    return;
  }
  // No request can use a pool without slots, and a map cannot describe one.
  const bool has_slots = args.k_cache.shape[1] > 0;
  const float scale = args.scale.value() * std::numbers::log2e_v<float>;
  const Params params{
      .q = make_tile_map(args.q, kWarpgroupRows),
      .k_new = make_tile_map(args.k_new, C::kKeys),
      .v_new = make_tile_map(args.v_new, C::kKeys),
      .k_cache = has_slots ? make_tile_map(args.k_cache, C::kKeys) : CUtensorMap{},
      .v_cache = has_slots ? make_tile_map(args.v_cache, C::kKeys) : CUtensorMap{},
      .plan = plan,
      .table = Strided(args.frame_table),
      .bias = Strided(args.frame_bias.value_or(TensorView{})),
      .o = MutableStrided(args.o),
      .lse = MutableStrided(args.lse.value_or(MutableTensorView{})),
      .partials = partials,
      .queries = static_cast<int>(args.q.shape[1]),
      .frame_tokens = static_cast<int>(args.frame_tokens),
      .head_dim = static_cast<int>(args.q.shape[3]),
      .keys_pooled = args.k_cache.shape[0] == 1,
      .values_pooled = args.v_cache.shape[0] == 1,
      .scale = {std::max(std::abs(scale), FLT_MIN), scale < 0},
  };
  call.launch(video_attention<C>,
              {.grid = static_cast<unsigned>(blocks),
               .threads = C::kThreads,
               .shared_bytes = sizeof(Shared<C>),
               .overlaps_previous = true},
              params);
}

template <class T>
void launch_as(const VideoAttentionArgs& args, GpuCall& call) {
  const std::int64_t head_dim = args.q.shape[3];
  const auto padded = [&](int keys) { return ceil_div(args.frame_tokens, keys) * keys; };
  if (head_dim <= 64) {
    launch_with<Traits<T, 64, 128, 3, false>>(args, call);
  } else if (head_dim > 128) {
    launch_with<Traits<T, 256, 80, 2, false>>(args, call);
  } else if (padded(176) <= padded(128)) {
    launch_with<Traits<T, 128, 176, 2, false>>(args, call);
  } else {
    launch_with<Traits<T, 128, 128, 2, true>>(args, call);
  }
}

}  // namespace

void launch(const VideoAttentionArgs& args, GpuCall& call) {
  with_element_type(args.q.dtype, [&]<class T> { launch_as<T>(args, call); });
}

}  // namespace longwave::video::sm90
