#include "video/attention/launch.cuh"
#include "video/attention/sm80/backward.cuh"
#include "video/attention/sm80/forward.cuh"
#include "video/kernels.h"

namespace longwave::video {
namespace {

using namespace sm80;

/// Where only one fits, they run in two waves: no block waits for another.
int persistent_blocks(const GpuCall& call) { return 2 * call.device().multiprocessors; }

}  // namespace

template <>
void launch<Sm80>(const VideoAttentionArgs& args, GpuCall& call) {
  with_row_type(args.q, [&]<class T, int HeadDim> {
    using C = Traits<T, HeadDim>;
    const Tiling tiling{C::kQueries, C::kKeys, persistent_blocks(call)};
    call.launch(video_attention<C>,
                {.grid = static_cast<unsigned>(tiling.blocks),
                 .threads = kWarpgroupThreads,
                 .shared_bytes = sizeof(Shared<C>)},
                Params{Tokens(args.q),
                       {args.k_new, args.k_cache},
                       {args.v_new, args.v_cache},
                       make_problem<HeadDim>(args, tiling, call),
                       outputs_of(args)});
  });
}

template <>
void launch<Sm80>(const VideoAttentionBackwardArgs& args, GpuCall& call) {
  with_row_type(args.q, [&]<class T, int HeadDim> {
    const Tiling tiling{kWarpgroupRows, BackwardTraits<T, HeadDim, Job::kQueries>::kStreamed,
                        persistent_blocks(call)};
    launch_backward<T, HeadDim>(
        args, tiling, call,
        [&]<Job TheJob>(const Problem& problem, const Backward& backward, unsigned blocks) {
          using C = BackwardTraits<T, HeadDim, TheJob>;
          call.launch(video_gradients<C>,
                      {.grid = blocks,
                       .threads = kWarpgroupThreads,
                       .shared_bytes = sizeof(BackwardShared<C>)},
                      BackwardParams{Tokens(args.q),
                                     Tokens(args.d_o),
                                     {args.k_new, args.k_cache},
                                     {args.v_new, args.v_cache},
                                     problem,
                                     backward});
        });
  });
}

}  // namespace longwave::video
