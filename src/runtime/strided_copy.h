#pragma once

#include "longwave/tensor.h"
#include "runtime/gpu_call.h"

namespace longwave {

/// Launches `target = source`, for two views of one shape and dtype and of any strides. They have
/// at least one axis and are not empty.
void launch_strided_copy(const TensorView& source, const MutableTensorView& target, GpuCall& call);

/// The same into a PaddedLayout, whose padding it zeroes.
void launch_padded_copy(const TensorView& source, const MutableTensorView& target, GpuCall& call);

}  // namespace longwave
