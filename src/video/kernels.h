#pragma once

#include "common/arch.h"
#include "longwave/video.h"

namespace longwave {
class GpuCall;
}

// The launchers, specialised in attention/sm80/ and attention/sm90/. Tensors have aligned rows.
// Caches and their gradients are (pools, NSLOT, S, NH, D), with one pool or one for each request.
namespace longwave::video {

template <class Arch>
void launch(const VideoAttentionArgs& args, GpuCall& call);

template <class Arch>
void launch(const VideoAttentionBackwardArgs& args, GpuCall& call);

}  // namespace longwave::video
