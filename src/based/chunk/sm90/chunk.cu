// The chunk kernels on wgmma.

#include "based/chunk/launch.cuh"
#include "based/chunk/tuning.h"
#include "device/sm90/gemm.cuh"

namespace longwave::based {

template <>
struct Tuning<Sm90> {
  static constexpr int kStateUpdateUnroll = 2;
  /// Leaves registers for a block of `prefix_scan` on the same multiprocessor. setmaxnreg then
  /// moves registers from the consumers to the state warpgroup.
  static constexpr int kForwardRegisters = 160;
};

template void launch_chunk<Sm90>(const BasedArgs& args, GpuCall& call);
template void launch_chunk<Sm90>(const BasedBackwardArgs& args, GpuCall& call);

}  // namespace longwave::based
