#include <string>

#include "comba/backends.h"
#include "comba/sm90/launch.h"
#include "runtime/gpu_call.h"

namespace longwave::comba {

void run_on_gpu(const CombaArgs& args, GpuCall& call) {
  if (!call.device().hopper) {
    throw Unsupported("Comba has no portable GPU kernel: it needs a Hopper GPU");
  }
  if (args.v.dtype == DType::kFloat32) {
    throw Unsupported("Comba has no GPU kernel for float32: use bfloat16, float16 or the CPU");
  }
  if (args.k.shape[3] > sm90::kMaxKeyDim) {
    throw Unsupported("Comba has no GPU kernel for K over 128, got " +
                      std::to_string(args.k.shape[3]));
  }
  CombaArgs aligned = args;
  aligned.q = call.aligned_input(args.q);
  aligned.k = call.aligned_input(args.k);
  if (args.p) {
    aligned.p = call.aligned_input(*args.p);
  }
  aligned.v = call.aligned_input(args.v);
  aligned.o = call.aligned_output(args.o);
  sm90::launch(aligned, call);
}

}  // namespace longwave::comba
