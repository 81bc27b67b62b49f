// The chunk kernels on mma.sync.

#include "based/chunk/launch.cuh"
#include "based/chunk/tuning.h"
#include "device/sm80/gemm.cuh"

namespace longwave::based {

template <>
struct Tuning<Sm80> {
  static constexpr int kStateUpdateUnroll = 1;
  /// Without setmaxnreg, every warpgroup gets as many as the state warpgroup needs.
  static constexpr int kForwardRegisters = kFullRegisters;
};

template void launch_chunk<Sm80>(const BasedArgs& args, GpuCall& call);
template void launch_chunk<Sm80>(const BasedBackwardArgs& args, GpuCall& call);

}  // namespace longwave::based
