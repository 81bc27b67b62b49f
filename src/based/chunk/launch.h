#pragma once

#include "common/arch.h"
#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

namespace longwave::based {

inline constexpr int kLargestScanKeyDim = 16;

/// Both take aligned 16-bit tensors with at least one token, and states whose last axis is dense.
template <class Arch>
void launch_scan(const BasedArgs& args, GpuCall& call);
template <class Arch>
void launch_scan(const BasedBackwardArgs& args, GpuCall& call);

}  // namespace longwave::based
