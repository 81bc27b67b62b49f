#pragma once

#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

// Queries against keys pair by pair, for K up to 128. With 16-bit tensors and K up to 32, only the
// pairs within a group of tokens meet: time is then linear in T, and there may be states. T is at
// least 1, and rows are dense and aligned to 16 bytes.
namespace longwave::based {

void launch_quadratic(const BasedArgs& args, GpuCall& call);
void launch_quadratic(const BasedBackwardArgs& args, GpuCall& call);

}  // namespace longwave::based
