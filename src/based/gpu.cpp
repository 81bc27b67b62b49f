#include <string>

#include "based/backends.h"
#include "based/portable/launch.h"
#include "runtime/gpu_call.h"

namespace longwave::based {

void run_on_gpu(const BasedArgs& args, GpuCall& call) {
  if (args.v.dtype == DType::kFloat32) {
    throw Unsupported("Based has no GPU kernel for float32: use bfloat16, float16 or the CPU");
  }
  if (args.k.shape[3] > kMaxScanKeyDim) {
    throw Unsupported("Based has no GPU kernel for K over 16, got " +
                      std::to_string(args.k.shape[3]));
  }
  BasedArgs aligned = args;
  aligned.q = call.aligned_input(args.q);
  aligned.k = call.aligned_input(args.k);
  aligned.v = call.aligned_input(args.v);
  aligned.o = call.aligned_output(args.o);
  launch_scan(aligned, call);
}

}  // namespace longwave::based
