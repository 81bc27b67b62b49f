#pragma once

#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba::sm90 {

inline constexpr int kMaxKeyDim = 128;

/// Takes aligned 16-bit tensors.
void launch(const CombaArgs& args, GpuCall& call);

}  // namespace longwave::comba::sm90
