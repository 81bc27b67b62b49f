#pragma once

#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

// Every query against every key that it sees, for K up to 128. There are no states, T is at least
// 1, and rows are dense and aligned to 16 bytes.
namespace longwave::based {

void launch_quadratic(const BasedArgs& args, GpuCall& call);
void launch_quadratic(const BasedBackwardArgs& args, GpuCall& call);

}  // namespace longwave::based
