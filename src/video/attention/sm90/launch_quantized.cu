#include "video/attention/sm90/quantized_forward.cuh"
#include "video/kernels.h"

namespace longwave::video {

template <>
void launch<Sm90>(const QuantizedCall& args, GpuCall& call) {
  with_quantized_tile(args, [&]<int HeadDim, int Keys> {
    using Traits = sm90::QuantizedTraits<HeadDim, Keys>;
    const Tiling tiling{Traits::kQueries, Keys, call.device().multiprocessors, true};
    call.launch(sm90::quantized_attention<Traits>,
                {.grid = static_cast<unsigned>(tiling.blocks),
                 .threads = Traits::kThreads,
                 .shared_bytes = sizeof(sm90::QuantizedSharedStorage<Traits>),
                 .pdl = true},
                prepare_quantized(args, tiling, call));
  });
}

}  // namespace longwave::video
