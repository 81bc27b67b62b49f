#pragma once

#include "common/slots.h"
#include "longwave/tensor.h"
#include "runtime/gpu_call.h"

namespace longwave {

/// Zeroes the tokens of a varlen batch that no sequence writes: those past the end of `cu_seqlens`,
/// and those of sequences without a slot. `target` is (1, T, H, D) with aligned rows, or (1, T, H).
void launch_zero_padding(const MutableTensorView& target, const TensorView& cu_seqlens,
                         GpuCall& call, const Slots& slots = {});

}  // namespace longwave
