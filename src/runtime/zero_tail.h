#pragma once

#include "longwave/tensor.h"
#include "runtime/gpu_call.h"

namespace longwave {

/// Launches `target[0, cu_seqlens[-1]:] = 0`, for a view (1, T, H, D) with aligned rows or any (1,
/// T, H).
void launch_zero_tail(const MutableTensorView& target, const TensorView& cu_seqlens, GpuCall& call);

}  // namespace longwave
