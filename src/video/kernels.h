#pragma once

#include "common/arch.h"
#include "video/call.h"

namespace longwave {
class GpuCall;
}

// The launchers, specialised in attention/sm80/ and attention/sm90/.
namespace longwave::video {

template <class Arch>
void launch(const ForwardCall& args, GpuCall& call);

template <class Arch>
void launch(const QuantizedCall& args, GpuCall& call);

template <class Arch>
void launch(const BackwardCall& args, GpuCall& call);

/// Queues Hopper's fused backward kernel, if it serves the call.
bool try_launch_fused(const BackwardCall& args, GpuCall& call);

}  // namespace longwave::video
