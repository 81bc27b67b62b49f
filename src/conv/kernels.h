// The convolution's kernels. Their token tensors have the four axes (B, T, G, C / G).
#pragma once

#include "longwave/short_conv.h"
#include "runtime/gpu_call.h"

namespace longwave::conv {

/// All outputs, as if each state were zero. Rows are whole vectors (GpuCall::pad).
void launch_forward(const ShortConvArgs& args, GpuCall& call);

/// The first `outputs` outputs of each sequence, and its new state. It takes any strides.
void launch_step(const ShortConvArgs& args, int outputs, GpuCall& call);

/// Rows are whole vectors.
void launch_backward(const ShortConvBackwardArgs& args, GpuCall& call);

}  // namespace longwave::conv
