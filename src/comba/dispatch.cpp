#include "comba/dispatch.h"

#include <optional>

#include "comba/kernels.h"
#include "common/views.h"
#include "runtime/gpu_call.h"
#include "runtime/zero_tail.h"

namespace longwave::comba {
namespace {

template <class Args>
bool has_sequences(const Args& args) {
  return !args.cu_seqlens || args.cu_seqlens->shape[0] > 1;
}

template <class Args>
bool is_chunked(const Args& args) {
  return args.v.dtype != DType::kFloat32 && !is_empty(args.v);
}

template <class Args>
void launch_chunk_for_device(const Args& args, GpuCall& call) {
  with_arch(call.device().use_sm90, [&]<class Arch> { launch_chunk(Arch{}, args, call); });
}

/// A few tokens on a state: the time is that of moving the state, which the recurrent kernel does
/// fastest, and in place for any strides.
bool is_decoding(const CombaArgs& args) {
  constexpr int kMaxDecodedTokens = 8;
  return args.initial_state && !args.cu_seqlens && args.v.shape[1] <= kMaxDecodedTokens;
}

void forward(CombaArgs args, GpuCall& call) {
  if (is_decoding(args)) {
    launch_recurrent(args, std::nullopt, call);
    return;
  }
  call.align(args.q, args.k, args.v, args.p, args.initial_state, args.o, args.final_state);
  if (args.cu_seqlens) {
    launch_zero_tail(args.o, *args.cu_seqlens, call);
  }
  if (has_sequences(args) && is_chunked(args)) {
    launch_chunk_for_device(args, call);
  } else if (has_sequences(args)) {
    launch_recurrent(args, std::nullopt, call);
  }
}

void backward(CombaBackwardArgs args, GpuCall& call) {
  call.align(args.q, args.k, args.v, args.p, args.d_o, args.initial_state, args.d_final_state);
  call.align(args.d_q, args.d_k, args.d_v, args.d_p, args.d_initial_state);
  if (args.cu_seqlens) {
    for (const MutableTensorView& gradient :
         {args.d_q, args.d_k, args.d_v, args.d_beta, args.d_g}) {
      launch_zero_tail(gradient, *args.cu_seqlens, call);
    }
    if (args.d_p) {
      launch_zero_tail(*args.d_p, *args.cu_seqlens, call);
    }
  }
  if (has_sequences(args) && is_chunked(args)) {
    launch_chunk_for_device(args, call);
  } else if (has_sequences(args)) {
    launch_recurrent(args, call);
  }
}

}  // namespace

void run_on_gpu(const CombaArgs& args, GpuCall& call) { forward(args, call); }

void backward_on_gpu(const CombaBackwardArgs& args, GpuCall& call) { backward(args, call); }

void step_on_gpu(const CombaStepArgs& args, GpuCall& call) {
  launch_recurrent(as_call(args), args.state_indices, call);
}

}  // namespace longwave::comba
