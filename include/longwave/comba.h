#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

inline constexpr int kCombaMaxKeyDim = 256;
inline constexpr int kCombaMaxValueDim = 512;

/// Which state a token's read key sees.
enum class CombaRead : std::uint8_t {
  kAfterDecay,   ///< u = beta (v - exp(g) S^T p)
  kBeforeDecay,  ///< u = beta (v - S^T p)
};

/// Makes `g` and `beta` a layer's raw projections, which the kernels activate in fp32.
struct CombaRawGates {
  /// (HV), fp32 or the dtype of v. With it, the log gate is -exp(a_log) softplus(g + dt_bias).
  std::optional<TensorView> a_log{};
  std::optional<TensorView> dt_bias{};  ///< like a_log, and only with it; zero when absent
  std::optional<float> beta_max{};      ///< 1 or 2. With it, the step is beta_max sigmoid(beta).
};

/// The gated delta rule with a separate read key. Each sequence and value head has a (K, V) state
/// S, and each token does
///
///     u = beta (v - exp(g) S^T p)      S = exp(g) S + k u^T      o = S^T (scale q)
///
/// The N sequences are the rows of the batch, or what `cu_seqlens` packs into its one row.
struct CombaArgs {
  TensorView q;                   ///< (B, T, H, K)
  TensorView k;                   ///< (B, T, H, K)
  TensorView v;                   ///< (B, T, HV, V), HV a multiple of H
  std::optional<TensorView> p{};  ///< (B, T, H, K); k when absent
  TensorView beta;                ///< (B, T, HV), fp32 or the dtype of v
  TensorView g;                   ///< (B, T, HV), fp32 or the dtype of v; a log gate in [-inf, 0]
  MutableTensorView o;            ///< like v; zero past the end of `cu_seqlens`
  std::optional<float> scale{};   ///< K^-0.5 when absent
  CombaRead read = CombaRead::kAfterDecay;
  bool l2norm = false;  ///< first replaces each of q, k and p by x / sqrt(x . x + 1e-6)
  std::optional<TensorView> initial_state{};  ///< (N, HV, K, V) fp32; zero when absent
  std::optional<MutableTensorView>
      final_state{};                       ///< (N, HV, K, V) fp32, apart from the initial one
  std::optional<TensorView> cu_seqlens{};  ///< (N + 1) int32 or int64, rising from 0 to at most T
  CombaRawGates raw_gates{};
  /// A sequence's results have the same bits in any batch, and when it is fed in pieces of
  /// multiples of 64 tokens through an fp32 state. Few long sequences then take longer.
  bool invariant = false;
};

/// The gradients of a call, from those of its results. It needs nothing from the forward pass but
/// the inputs, which have the meaning of their namesakes in CombaArgs. Each gradient has the shape
/// and dtype of what it belongs to, and is zero past the end of `cu_seqlens`.
struct CombaBackwardArgs {
  TensorView q;
  TensorView k;
  TensorView v;
  std::optional<TensorView> p{};
  TensorView beta;
  TensorView g;
  TensorView d_o;
  MutableTensorView d_q;
  MutableTensorView d_k;  ///< without p, of the keys in both their roles
  MutableTensorView d_v;
  std::optional<MutableTensorView> d_p{};  ///< if and only if there is p
  MutableTensorView d_beta;
  MutableTensorView d_g;
  std::optional<float> scale{};
  CombaRead read = CombaRead::kAfterDecay;
  bool l2norm = false;
  std::optional<TensorView> initial_state{};
  std::optional<TensorView> d_final_state{};  ///< zero when absent
  std::optional<MutableTensorView> d_initial_state{};
  std::optional<TensorView> cu_seqlens{};
  CombaRawGates raw_gates{};
  std::optional<MutableTensorView> d_a_log{};    ///< if and only if there is a_log
  std::optional<MutableTensorView> d_dt_bias{};  ///< likewise
};

/// Decoding: the same recurrence for one or a few tokens, on states that it updates in place.
/// Members have the meaning of their namesakes in CombaArgs.
struct CombaStepArgs {
  TensorView q;
  TensorView k;
  TensorView v;
  std::optional<TensorView> p{};
  TensorView beta;
  TensorView g;
  MutableTensorView o;
  std::optional<float> scale{};
  CombaRead read = CombaRead::kAfterDecay;
  bool l2norm = false;
  /// (N, HV, K, V), or with `state_indices` a pool of any number of slots: fp32, bf16 or fp16, with
  /// either of the last two axes dense for full speed. A 16-bit state is rounded when it is stored.
  MutableTensorView state;
  /// (N) int32 or int64, each request's own slot. With -1, no slot changes and its output is zero.
  std::optional<TensorView> state_indices{};
  std::optional<TensorView> cu_seqlens{};
  CombaRawGates raw_gates{};
  /// (B, T) int32 or int64: the slot that takes the state after each token, or -1 for none. Nothing
  /// else is then stored. A slot may be named once, and by no request but one that reads it.
  std::optional<TensorView> write_indices{};
};

/// Advances the slots of packed sequences of any lengths in place. A sequence of no tokens changes
/// nothing. Members have the meaning of their namesakes in CombaArgs and CombaStepArgs.
struct CombaPrefillArgs {
  TensorView q;
  TensorView k;
  TensorView v;
  std::optional<TensorView> p{};
  TensorView beta;
  TensorView g;
  MutableTensorView o;
  std::optional<float> scale{};
  CombaRead read = CombaRead::kAfterDecay;
  bool l2norm = false;
  MutableTensorView state;
  TensorView state_indices;
  TensorView cu_seqlens;
  CombaRawGates raw_gates{};
  bool invariant = false;
  /// (N) bool. Where it is false, the sequence starts from zero whatever its slot holds.
  std::optional<TensorView> has_state{};
  /// (M, 2) int32 or int64. A row (end, slot) stores the state after packed token end - 1 in a slot
  /// that the call uses for nothing else. `end` lies a positive multiple of 64 past its sequence's
  /// start, and rows are sorted by it. Rows whose slot is -1 are padding, and come last.
  std::optional<TensorView> checkpoints{};
};

std::size_t workspace_bytes(const CombaArgs& args);
void run(const CombaArgs& args, const Context& context = {});

std::size_t workspace_bytes(const CombaBackwardArgs& args);
void run(const CombaBackwardArgs& args, const Context& context = {});

std::size_t workspace_bytes(const CombaPrefillArgs& args);
void run(const CombaPrefillArgs& args, const Context& context = {});

std::size_t workspace_bytes(const CombaStepArgs& args);
void run(const CombaStepArgs& args, const Context& context = {});

}  // namespace longwave
