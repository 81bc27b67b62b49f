#include "comba/chunk/backward.cuh"
#include "comba/chunk/sm90/launch.cuh"
#include "comba/chunk/sm90/reverse.cuh"
#include "comba/kernels.h"

namespace longwave::comba {

void launch_chunk(Sm90 /*arch*/, const CombaBackwardArgs& args, GpuCall& call) {
  launch_backward<Sm90, sm90::Launcher>(args, call);
}

}  // namespace longwave::comba
