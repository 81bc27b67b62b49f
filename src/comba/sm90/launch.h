#pragma once

#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba::sm90 {

/// Takes aligned 16-bit tensors with at least one token.
void launch(const CombaArgs& args, GpuCall& call);

}  // namespace longwave::comba::sm90
