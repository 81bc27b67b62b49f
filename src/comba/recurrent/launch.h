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

/// The backward pass token by token, on fp32 tensors with dense rows; or of any dtype where `v` is
/// empty. It leaves the gradients past the end of `cu_seqlens` alone.
void launch_recurrent(const CombaBackwardArgs& args, GpuCall& call);

}  // namespace longwave::comba
