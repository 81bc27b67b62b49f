#include "comba/chunk/backward.cuh"
#include "comba/chunk/sm80/launch.cuh"
#include "comba/kernels.h"

namespace longwave::comba {

void launch_chunk(Sm80 /*arch*/, const CombaBackwardArgs& args, GpuCall& call) {
  launch_backward<Sm80, sm80::Launcher>(args, call);
}

}  // namespace longwave::comba
