// The two recurrences of the backward pass. With U = B Y and Z the gradient of U, in the notation
// of params.cuh:
//
//     recompute   Y  = (I + M B)^-1 (V - diag(d) P S)
//                 S' = d_last S + K^T diag(w) B Y
//     reverse     Z  = (I + B M)^-T (A^T dO + diag(w) K dS')
//                 dS = d_last dS' + Q^T diag(scale d) dO - P^T diag(d) B Z
//
// Neither needs the other, so they run side by side. Each stores its state at every chunk,
// but for those that the gradient kernel carries (state_carry.h).
// Where sequences are split (segments.h), both are launched twice: for the summaries, of which only
// the recompute pass finds the transition matrices, and after the scans for the other segments.
// With `wide_summaries`, the forward pass's summary kernel does that for the recompute pass.
#pragma once

#include "comba/chunk/chunk_states.cuh"
#include "comba/chunk/params.cuh"

namespace longwave::comba {

/// beta = applied * deferred. The reverse pass leaves applied * Z in d_v. That is final for most
/// tokens; a beta so small that it would flush Z to zero, which d_beta needs, is applied last.
struct BetaSplit {
  float applied;
  float deferred;
};

template <class T>
__device__ inline BetaSplit split_beta(float beta) {
  const bool is_small = fabsf(beta) < (kIsFloat16<T> ? 0x1p-4F : 0x1p-40F);
  return {is_small ? 1 : beta, is_small ? beta : 1};
}

struct BackwardPassTraits : PassTraits {
  struct Params : ChunkParams {
    ChunkStates chunk_states;
  };

  static constexpr bool kForward = false;

  template <class Arch>
  struct StateSink : ChunkStateWriter<Arch> {
    __device__ StateSink(const Params& params, const WorkItem& work, int column)
        : ChunkStateWriter<Arch>(params.chunk_states, work.segment, work.head, column,
                                 work.stores_results<BackwardPassTraits>(params)) {}
  };
};

/// From dO to applied * Z.
struct ReversePass : BackwardPassTraits {
  static constexpr bool kQueries = true;
  static constexpr bool kReverse = true;
  static constexpr PdlWait kPdlWait = PdlWait::kFirst;

  template <class T>
  static constexpr bool kBetaOnColumns = false;
  template <class T>
  __device__ static BetaFactors beta_factors(float beta) {
    return {split_beta<T>(beta).applied, -split_beta<T>(beta).deferred, 1};
  }
};

/// From V to Y. It is launched behind the reverse pass, which lets it start only when all that both
/// read is written, or is announced by a prepare pass beside them.
struct RecomputePass : BackwardPassTraits {
  static constexpr PdlWait kPdlWait = PdlWait::kLast;

  template <class T>
  static constexpr bool kBetaOnColumns = true;
  template <class T>
  __device__ static BetaFactors beta_factors(float beta) {
    return {1, 1, beta};
  }
};

/// What the two leave for a gradient kernel, beside applied * Z in d_v.
struct Recurrences {
  MutableTensorView y;
  ChunkStates states, d_states;
};

namespace sm90 {

template <class T, int KeyDim>
inline constexpr bool kHasGradientKernel = !kIsFloat16<T> && KeyDim <= 128;

/// The forward pass's wide summaries, beside the kernel ahead. For bf16 and 128 padded keys.
void launch_later_summaries(const ChunkParams& params, const PassTensors& tensors, Problem problem,
                            const Plan& plan, GpuCall& call);

/// The chunk states have a multiple of 64 columns.
void launch_gradients(const CombaBackwardArgs& args, const Recurrences& stored, GpuCall& call);

}  // namespace sm90

}  // namespace longwave::comba
