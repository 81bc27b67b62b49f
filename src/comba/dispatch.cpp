#include "comba/dispatch.h"

#include <algorithm>

#include "comba/kernels.h"
#include "comba/plan.h"
#include "common/views.h"
#include "runtime/gpu_call.h"
#include "runtime/zero_padding.h"

namespace longwave::comba {
namespace {

bool suits_tensor_cores(const TensorView& v) { return v.dtype != DType::kFloat32 && !is_empty(v); }

/// A few tokens for each state, as far as the host can tell. A prefill's many sequences may be the
/// padding around one prompt.
bool is_decoding(const Forward& args, const Sequences& sequences) {
  const int most =
      sequences.packed() && !args.in_place ? std::max(sequences.count, kShortTokens) : kShortTokens;
  return args.initial_state && !args.invariant && sequences.tokens <= most;
}

/// The longest packed sequence that goes to the recurrent kernel; -1 for none. Where the chunk
/// kernel takes all sequences in one wave, a second launch would gain nothing.
int short_tokens_of(const Forward& args, const Sequences& sequences, const GpuCall& call) {
  const bool moves_states = args.initial_state || args.final_state;
  const bool many = sequences.count * args.v.shape[2] > call.device().multiprocessors;
  return sequences.packed() && moves_states && many && !args.invariant ? kShortTokens : -1;
}

void backward_of_activated_gates(CombaBackwardArgs args, GpuCall& call) {
  if (is_empty(args.d_q) && is_empty(args.d_initial_state.value_or(args.d_q))) {
    return;
  }
  call.align(args.q, args.k, args.v, args.p, args.d_o, args.d_q, args.d_k, args.d_v, args.d_p);
  if (args.cu_seqlens) {
    for (const MutableTensorView& gradient :
         {args.d_q, args.d_k, args.d_v, args.d_beta, args.d_g}) {
      launch_zero_padding(gradient, *args.cu_seqlens, call);
    }
    if (args.d_p) {
      launch_zero_padding(*args.d_p, *args.cu_seqlens, call);
    }
  }
  if (Sequences(args.v, args.cu_seqlens).count == 0) {
    return;
  }
  if (suits_tensor_cores(args.v)) {
    with_arch(call.device().use_sm90, [&]<class Arch> { launch_chunk(Arch{}, args, call); });
  } else {
    launch_recurrent(args, call);
  }
}

}  // namespace

void forward_on_gpu(Forward args, GpuCall& call) {
  const Sequences sequences(args.v, args.cu_seqlens);
  if (!suits_tensor_cores(args.v) || sequences.count == 0 || is_decoding(args, sequences)) {
    launch_recurrent(args, call);
    return;
  }
  call.align(args.q, args.k, args.v, args.p, args.o);
  if (args.cu_seqlens) {
    launch_zero_padding(args.o, *args.cu_seqlens, call, args.slots());
  }
  const int short_tokens = short_tokens_of(args, sequences, call);
  with_arch(call.device().use_sm90,
            [&]<class Arch> { launch_chunk(Arch{}, args, short_tokens, call); });
  if (short_tokens >= 0) {
    launch_recurrent_beside_chunk(args, short_tokens, call);
  }
}

void step_on_gpu(const Forward& args, GpuCall& call) { launch_recurrent(args, call); }

void backward_on_gpu(const CombaBackwardArgs& args, GpuCall& call) {
  if (!args.raw_gates.a_log && !args.raw_gates.beta_max) {
    backward_of_activated_gates(args, call);
    return;
  }
  TensorView floats = args.g;
  floats.dtype = DType::kFloat32;
  const GateBuffers gates{call.allocate_like(floats), call.allocate_like(floats)};
  const GateBuffers d_gates{call.allocate_like(floats), call.allocate_like(floats)};
  CombaBackwardArgs activated = args;
  activated.g = gates.g;
  activated.beta = gates.beta;
  activated.d_g = d_gates.g;
  activated.d_beta = d_gates.beta;
  activated.raw_gates = {};

  launch_activation(args, gates, call);
  backward_of_activated_gates(activated, call);
  launch_activation_backward(args, d_gates, call);
}

}  // namespace longwave::comba
