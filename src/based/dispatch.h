#pragma once

#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments with `scale` set, and with tokens or states to write. An empty
// sequence copies its initial state to its final one, and the gradient the other way. Outputs and
// gradients past the end of `cu_seqlens` are zero.
namespace longwave::based {

inline constexpr float kDenominatorEpsilon = 1e-6F;

constexpr int state_rows(int key_dim) { return static_cast<int>(based_state_rows(key_dim)); }

/// The row that sums x_a x_b y, for a <= b in 0..K.
constexpr int state_row(int key_dim, int a, int b) { return a * (2 * key_dim + 1 - a) / 2 + b; }

void run_on_cpu(const BasedArgs& args);
void run_on_gpu(const BasedArgs& args, GpuCall& call);

void backward_on_cpu(const BasedBackwardArgs& args);
void backward_on_gpu(const BasedBackwardArgs& args, GpuCall& call);

void step_on_cpu(const BasedStepArgs& args);
void step_on_gpu(const BasedStepArgs& args, GpuCall& call);

/// A step is a call whose initial and final states are one tensor, but for `state_indices`.
inline BasedArgs as_call(const BasedStepArgs& step) {
  return {.q = step.q,
          .k = step.k,
          .v = step.v,
          .o = step.o,
          .scale = step.scale,
          .use_norm = step.use_norm,
          .initial_state = step.state,
          .final_state = step.state};
}

}  // namespace longwave::based
