#include <algorithm>

#include "runtime/gpu_call.h"
#include "video/backends.h"
#include "video/sm90/launch.h"

namespace longwave::video {
namespace {

/// A cache as (pools, NSLOT, S, NH, D). One pool for all requests, broadcast or not, stays one.
TensorView as_pools(TensorView cache) {
  if (cache.rank == 4) {
    std::shift_right(cache.shape.begin(), cache.shape.end(), 1);
    std::shift_right(cache.strides.begin(), cache.strides.end(), 1);
    cache.rank = 5;
    cache.strides[0] = 0;
  }
  if (cache.strides[0] == 0) {
    cache.shape[0] = 1;
  }
  return cache;
}

}  // namespace

void run_on_gpu(const VideoAttentionArgs& args, GpuCall& call) {
  if (!call.device().hopper) {
    throw Unsupported("video attention has no portable GPU kernel: it needs a Hopper GPU");
  }
  VideoAttentionArgs aligned = args;
  aligned.q = call.aligned_input(args.q);
  aligned.k_new = call.aligned_input(args.k_new);
  aligned.v_new = call.aligned_input(args.v_new);
  aligned.k_cache = call.aligned_input(as_pools(args.k_cache));
  aligned.v_cache = call.aligned_input(as_pools(args.v_cache));
  aligned.o = call.aligned_output(args.o);
  sm90::launch(aligned, call);
}

}  // namespace longwave::video
