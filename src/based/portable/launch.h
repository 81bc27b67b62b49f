#pragma once

#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

namespace longwave::based {

inline constexpr int kMaxScanKeyDim = 16;

/// Takes aligned 16-bit tensors.
void launch_scan(const BasedArgs& args, GpuCall& call);

}  // namespace longwave::based
