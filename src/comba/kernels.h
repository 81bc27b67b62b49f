// The launchers that dispatch.cpp chooses from.
#pragma once

#include <optional>

#include "common/arch.h"
#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba {

/// On tensor cores, for 16-bit tensors with aligned rows, at least one token and at least one
/// sequence. Nothing is written past the end of `cu_seqlens`.
void launch_chunk(Sm80 arch, const CombaArgs& args, GpuCall& call);
void launch_chunk(Sm90 arch, const CombaArgs& args, GpuCall& call);
void launch_chunk(Sm80 arch, const CombaBackwardArgs& args, GpuCall& call);
void launch_chunk(Sm90 arch, const CombaBackwardArgs& args, GpuCall& call);

/// A copy in the workspace of fp16 keys with aligned rows, after l2norm.
TensorView launch_normalize(const TensorView& keys, GpuCall& call);

/// Token by token in fp32, on tensors of any dtype and strides. The two states may be one tensor,
/// and `state_indices` then gives each sequence's slot in it.
void launch_recurrent(const CombaArgs& args, const std::optional<TensorView>& state_indices,
                      GpuCall& call);

/// Token by token, on fp32 tensors with dense rows, or of any dtype where `v` is empty. It leaves
/// the gradients past the end of `cu_seqlens` alone.
void launch_recurrent(const CombaBackwardArgs& args, GpuCall& call);

}  // namespace longwave::comba
