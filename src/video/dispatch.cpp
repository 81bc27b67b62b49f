#include "video/dispatch.h"

#include <algorithm>

#include "runtime/gpu_call.h"
#include "video/kernels.h"

namespace longwave::video {
namespace {

/// Views a cache as (pools, NSLOT, S, NH, D). A pool that all requests share, by its rank or by a
/// zero stride, gives pools = 1.
template <class View>
void as_pools(View& cache) {
  if (cache.rank == 4) {
    std::shift_right(cache.shape.begin(), cache.shape.end(), 1);
    std::shift_right(cache.strides.begin(), cache.strides.end(), 1);
    cache.rank = 5;
    cache.shape[0] = 1;
    cache.strides[0] = 0;
  } else if (cache.strides[0] == 0) {
    cache.shape[0] = std::min<std::int64_t>(cache.shape[0], 1);
  }
}

template <class Args>
void align_and_launch(Args& args, GpuCall& call) {
  as_pools(args.k_cache);
  as_pools(args.v_cache);
  call.align(args.q, args.k_new, args.v_new, args.k_cache, args.v_cache, args.o);
  with_arch(call.device().use_sm90, [&]<class Arch> { launch<Arch>(args, call); });
}

}  // namespace

void run_on_gpu(const VideoAttentionArgs& args, GpuCall& call) {
  VideoAttentionArgs aligned = args;
  align_and_launch(aligned, call);
}

void backward_on_gpu(const VideoAttentionBackwardArgs& args, GpuCall& call) {
  VideoAttentionBackwardArgs aligned = args;
  for (auto* gradient : {&aligned.d_k_cache, &aligned.d_v_cache}) {
    if (gradient->has_value()) {
      as_pools(**gradient);
    }
  }
  call.align(aligned.d_o, aligned.d_q, aligned.d_k_new, aligned.d_v_new, aligned.d_k_cache,
             aligned.d_v_cache);
  align_and_launch(aligned, call);
}

}  // namespace longwave::video
