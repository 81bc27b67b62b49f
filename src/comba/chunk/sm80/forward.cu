#include "comba/chunk/forward.cuh"
#include "comba/chunk/sm80/launch.cuh"
#include "comba/kernels.h"

namespace longwave::comba {

void launch_chunk(Sm80 /*arch*/, const Forward& args, int short_tokens, GpuCall& call) {
  launch_forward<sm80::Launcher>(args, short_tokens, call);
}

}  // namespace longwave::comba
