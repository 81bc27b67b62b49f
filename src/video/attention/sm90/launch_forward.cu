#include "video/attention/launch.cuh"
#include "video/attention/sm90/forward.cuh"
#include "video/kernels.h"
#include "video/plan.h"

namespace longwave::video {
namespace {

using namespace sm90;

template <class Traits>
void launch_with(const VideoAttentionArgs& args, GpuCall& call) {
  const int blocks = call.device().multiprocessors;
  const Problem problem =
      make_problem<Traits::kHeadDim>(args, {Traits::kQueries, Traits::kKeys, blocks}, call);
  if (call.measuring()) {
    return;
  }
  call.launch(video_attention<Traits>,
              {.grid = static_cast<unsigned>(blocks),
               .threads = Traits::kThreads,
               .shared_bytes = sizeof(SharedStorage<Traits>),
               .pdl = true},
              Params{map_of(args.q, kWarpgroupRows),
                     {args.k_new, args.k_cache, Traits::kKeys},
                     {args.v_new, args.v_cache, Traits::kKeys},
                     problem,
                     outputs_of(args)});
}

}  // namespace

template <>
void launch<Sm90>(const VideoAttentionArgs& args, GpuCall& call) {
  with_row_type(args.q, [&]<class T, int HeadDim> {
    if constexpr (HeadDim == 64) {
      launch_with<ForwardTraits<T, 64, 128, 3, false>>(args, call);
    } else if constexpr (HeadDim == 256) {
      launch_with<ForwardTraits<T, 256, 80, 2, false>>(args, call);
    } else if (sm90_forward_keys_d128(args.frame_tokens) == 176) {
      launch_with<ForwardTraits<T, 128, 176, 2, false>>(args, call);
    } else {
      launch_with<ForwardTraits<T, 128, 128, 2, true>>(args, call);
    }
  });
}

}  // namespace longwave::video
