#pragma once

#include "common/arch.h"
#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba {

/// For 16-bit tensors with aligned rows, at least one token and at least one sequence. Nothing is
/// written past the end of `cu_seqlens`.
template <class Arch>
void launch_chunked(const CombaArgs& args, GpuCall& call);

template <class Arch>
void launch_chunked(const CombaBackwardArgs& args, GpuCall& call);

}  // namespace longwave::comba
