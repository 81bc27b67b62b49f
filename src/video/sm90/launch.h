#pragma once

#include "longwave/video.h"

namespace longwave {
class GpuCall;
}

namespace longwave::video::sm90 {

/// Takes aligned 16-bit tensors, the caches of rank 5 with a first axis of B or 1.
void launch(const VideoAttentionArgs& args, GpuCall& call);

}  // namespace longwave::video::sm90
