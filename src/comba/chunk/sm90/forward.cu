#include "comba/chunk/forward.cuh"
#include "comba/chunk/sm90/launch.cuh"
#include "comba/kernels.h"

namespace longwave::comba {

void launch_chunk(Sm90 /*arch*/, const CombaArgs& args, GpuCall& call) {
  launch_forward<sm90::Launcher>(args, call);
}

}  // namespace longwave::comba
