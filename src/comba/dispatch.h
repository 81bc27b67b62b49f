#pragma once

#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments with `scale` set, and with an output or a final state that is
// not empty.
namespace longwave::comba {

inline constexpr float kL2NormEpsilon = 1e-6F;

void run_on_cpu(const CombaArgs& args);
void run_on_gpu(const CombaArgs& args, GpuCall& call);

void backward_on_cpu(const CombaBackwardArgs& args);
void backward_on_gpu(const CombaBackwardArgs& args, GpuCall& call);

void step_on_cpu(const CombaStepArgs& args);
void step_on_gpu(const CombaStepArgs& args, GpuCall& call);

/// A step is a call whose initial and final states are one tensor, but for `state_indices`.
inline CombaArgs as_call(const CombaStepArgs& step) {
  return {.q = step.q,
          .k = step.k,
          .v = step.v,
          .p = step.p,
          .beta = step.beta,
          .g = step.g,
          .o = step.o,
          .scale = step.scale,
          .read = step.read,
          .l2norm = step.l2norm,
          .initial_state = step.state,
          .final_state = step.state};
}

}  // namespace longwave::comba
