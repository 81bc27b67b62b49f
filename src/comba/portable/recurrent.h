#pragma once

#include <optional>

#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba {

/// Runs the sequences token by token in fp32, on tensors of any dtype and strides. The two states
/// may be one tensor, and `state_indices` then gives each sequence's slot in it.
void launch_recurrent(const CombaArgs& args, const std::optional<TensorView>& state_indices,
                      GpuCall& call);

}  // namespace longwave::comba
