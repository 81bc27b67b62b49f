#pragma once

#include <optional>

#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

// Token by token in fp32, for K up to 32, on tensors of any dtype and strides.
namespace longwave::based {

/// The two states may be one tensor, and `state_indices` then gives each sequence's slot in it.
void launch_recurrent(const BasedArgs& args, const std::optional<TensorView>& state_indices,
                      GpuCall& call);

/// Tokens, if there are any, must be fp32.
void launch_recurrent(const BasedBackwardArgs& args, GpuCall& call);

}  // namespace longwave::based
