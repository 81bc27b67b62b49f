#include "conv/dispatch.h"

#include "conv/kernels.h"
#include "conv/plan.h"

namespace longwave::conv {

void forward_on_gpu(ShortConvArgs args, GpuCall& call) {
  args.x = grouped(args.x);
  args.y = grouped(args.y);
  if (args.state && args.x.shape[1] <= kStepTokens) {
    launch_step(args, kStepTokens, call);
    return;
  }
  call.pad(args.x, args.y);
  launch_forward(args, call);
  // The outputs that see a state are computed again. So only one thread reads and writes each of
  // its elements, and the mainloop above knows nothing of its strides or its dtype.
  if (args.state) {
    launch_step(args, kHalo, call);
  }
}

void backward_on_gpu(ShortConvBackwardArgs args, GpuCall& call) {
  args.x = grouped(args.x);
  args.d_y = grouped(args.d_y);
  args.d_x = grouped(args.d_x);
  call.pad(args.x, args.d_y, args.d_x);
  launch_backward(args, call);
}

}  // namespace longwave::conv
