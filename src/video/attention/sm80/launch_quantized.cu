#include "video/attention/sm80/quantized_forward.cuh"
#include "video/kernels.h"

namespace longwave::video {

template <>
void launch<Sm80>(const QuantizedCall& args, GpuCall& call) {
  with_quantized_tile(args, [&]<int HeadDim, int Keys> {
    const Tiling tiling{kWarpgroupRows, Keys, sm80_persistent_blocks(call.device().multiprocessors),
                        true};
    call.launch(sm80::quantized_attention<HeadDim, Keys>,
                {.grid = static_cast<unsigned>(tiling.blocks),
                 .threads = kWarpgroupThreads,
                 .shared_bytes = sizeof(sm80::QuantizedSharedStorage<HeadDim, Keys>)},
                prepare_quantized(args, tiling, call));
  });
}

}  // namespace longwave::video
