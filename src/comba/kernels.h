// The launchers that dispatch.cpp chooses from.
#pragma once

#include "comba/dispatch.h"
#include "common/arch.h"

namespace longwave::comba {

/// On tensor cores, for 16-bit tensors with aligned rows, at least one token and at least one
/// sequence. Packed sequences of up to `short_tokens` tokens, padding, and what lies past the end
/// of `cu_seqlens` are left alone.
void launch_chunk(Sm80 arch, const Forward& args, int short_tokens, GpuCall& call);
void launch_chunk(Sm90 arch, const Forward& args, int short_tokens, GpuCall& call);
void launch_chunk(Sm80 arch, const CombaBackwardArgs& args, GpuCall& call);
void launch_chunk(Sm90 arch, const CombaBackwardArgs& args, GpuCall& call);

/// A copy in the workspace of fp16 keys with aligned rows, after l2norm.
TensorView launch_normalize(const TensorView& keys, GpuCall& call);

/// The whole call token by token in fp32, on tensors of any dtype and strides.
void launch_recurrent(const Forward& args, GpuCall& call);
/// Only the sequences that `launch_chunk`, just ahead in the stream, has left. The two overlap.
void launch_recurrent_beside_chunk(const Forward& args, int short_tokens, GpuCall& call);

/// Token by token, on fp32 tensors with dense rows, or of any dtype where `v` is empty. It leaves
/// the gradients past the end of `cu_seqlens` alone.
void launch_recurrent(const CombaBackwardArgs& args, GpuCall& call);

/// Two fp32 tensors (B, T, HV).
struct GateBuffers {
  MutableTensorView g, beta;
};

void launch_activation(const CombaBackwardArgs& args, const GateBuffers& activated, GpuCall& call);
/// Writes the gradients of the raw gates, of A_log and of dt_bias.
void launch_activation_backward(const CombaBackwardArgs& args, const GateBuffers& d_activated,
                                GpuCall& call);

}  // namespace longwave::comba
