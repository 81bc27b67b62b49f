#pragma once

#include <optional>

#include "common/slots.h"
#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments with `scale` set, and with at least one result that is not
// empty.
namespace longwave::comba {

inline constexpr float kL2NormEpsilon = 1e-6F;

/// What the three forward calls come to. Members have the meaning of their public namesakes.
struct Forward : CombaArgs {
  std::optional<TensorView> state_indices{};
  std::optional<TensorView> has_state{};
  std::optional<TensorView> write_indices{};
  std::optional<TensorView> checkpoints{};
  /// The initial and final states are one pool, which an empty sequence leaves alone.
  bool in_place = false;

  [[nodiscard]] Slots slots() const {
    return {state_indices, has_state, final_state ? final_state->shape[0] : 0};
  }
};

inline Forward as_forward(const CombaArgs& args) { return {args}; }

template <class Args>
Forward in_place_forward(const Args& args) {
  Forward forward{{.q = args.q,
                   .k = args.k,
                   .v = args.v,
                   .p = args.p,
                   .beta = args.beta,
                   .g = args.g,
                   .o = args.o,
                   .scale = args.scale,
                   .read = args.read,
                   .l2norm = args.l2norm,
                   .initial_state = args.state,
                   .final_state = args.state,
                   .cu_seqlens = args.cu_seqlens,
                   .raw_gates = args.raw_gates}};
  forward.state_indices = args.state_indices;
  forward.in_place = true;
  return forward;
}

inline Forward as_forward(const CombaStepArgs& args) {
  Forward forward = in_place_forward(args);
  forward.write_indices = args.write_indices;
  return forward;
}

inline Forward as_forward(const CombaPrefillArgs& args) {
  Forward forward = in_place_forward(args);
  forward.has_state = args.has_state;
  forward.checkpoints = args.checkpoints;
  forward.invariant = args.invariant;
  return forward;
}

void forward_on_cpu(const Forward& args);
void forward_on_gpu(Forward args, GpuCall& call);
/// Always one launch of the recurrent kernel.
void step_on_gpu(const Forward& args, GpuCall& call);

void backward_on_cpu(const CombaBackwardArgs& args);
void backward_on_gpu(const CombaBackwardArgs& args, GpuCall& call);

}  // namespace longwave::comba
