#include "comba/backends.h"
#include "comba/portable/recurrent.h"
#include "comba/sm90/launch.h"
#include "runtime/gpu_call.h"
#include "runtime/zero_tail.h"

namespace longwave::comba {
namespace {

CombaArgs with_aligned_rows(CombaArgs args, GpuCall& call) {
  args.q = call.aligned_input(args.q);
  args.k = call.aligned_input(args.k);
  args.v = call.aligned_input(args.v);
  args.o = call.aligned_output(args.o);
  if (args.p) {
    args.p = call.aligned_input(*args.p);
  }
  if (args.initial_state) {
    args.initial_state = call.aligned_input(*args.initial_state);
  }
  if (args.final_state) {
    args.final_state = call.aligned_output(*args.final_state);
  }
  return args;
}

}  // namespace

void run_on_gpu(const CombaArgs& args, GpuCall& call) {
  const CombaArgs aligned = with_aligned_rows(args, call);
  if (args.cu_seqlens) {
    launch_zero_tail(aligned.o, *args.cu_seqlens, call);
  }
  if (call.device().hopper && args.v.dtype != DType::kFloat32 && args.v.shape[1] > 0) {
    sm90::launch(aligned, call);
  } else {
    launch_recurrent(aligned, std::nullopt, call);
  }
}

void step_on_gpu(const CombaStepArgs& args, GpuCall& call) {
  launch_recurrent(as_call(args), args.state_indices, call);
}

}  // namespace longwave::comba
