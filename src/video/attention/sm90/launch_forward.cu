#include "video/attention/launch.cuh"
#include "video/attention/sm90/forward.cuh"
#include "video/kernels.h"
#include "video/plan.h"

namespace longwave::video {
namespace {

using namespace sm90;

template <class Traits>
Tiling tiling_of(const GpuCall& call) {
  return {Traits::kQueries, Traits::kKeys, Traits::kBlocksPerSm * call.device().multiprocessors};
}

template <class Traits>
void launch_with(const ForwardCall& args, GpuCall& call) {
  const Tiling tiling = tiling_of<Traits>(call);
  const Problem problem = make_problem<Traits::kHeadDim>(args, tiling, call);
  if (call.measuring()) {
    return;
  }
  call.launch(video_attention<Traits>,
              {.grid = static_cast<unsigned>(tiling.blocks),
               .threads = Traits::kThreads,
               .shared_bytes = sizeof(SharedStorage<Traits>),
               .pdl = true},
              Params{{args, args.q, kWarpgroupRows},
                     key_maps(args, Traits::kKeys),
                     value_maps(args, Traits::kKeys),
                     problem,
                     outputs_of(args)});
}

template <class Large>
void launch_large_or_small(const ForwardCall& args, GpuCall& call) {
  if (prefers_small_tiles(args.chunk_tokens(), args.key_run_tokens(), tiling_of<Large>(call))) {
    launch_with<ForwardTraits<typename Large::T, Large::kHeadDim, 64, 1, true>>(args, call);
  } else {
    launch_with<Large>(args, call);
  }
}

}  // namespace

template <>
void launch<Sm90>(const ForwardCall& args, GpuCall& call) {
  with_row_type(args.q, [&]<class T, int HeadDim> {
    if constexpr (HeadDim == 64) {
      launch_large_or_small<ForwardTraits<T, 64, 128, 3, false>>(args, call);
    } else if constexpr (HeadDim == 256) {
      launch_with<ForwardTraits<T, 256, 80, 2, false>>(args, call);
    } else if (args.clip == nullptr && sm90_forward_keys_d128(args.frame_tokens) == 176) {
      launch_large_or_small<ForwardTraits<T, 128, 176, 2, false, 6>>(args, call);
    } else {
      launch_large_or_small<ForwardTraits<T, 128, 128, 2, true, 5>>(args, call);
    }
  });
}

}  // namespace longwave::video
