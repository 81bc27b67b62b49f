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
  MutableTensorView state;  ///< (B, HV, K, V) fp32, or with `state_indices` a pool (N, HV, K, V)
  /// (B) int32 or int64, each request's own slot. With -1, no slot changes and its output is zero.
  std::optional<TensorView> state_indices{};
};

std::size_t workspace_bytes(const CombaArgs& args);
void run(const CombaArgs& args, const Context& context = {});

std::size_t workspace_bytes(const CombaBackwardArgs& args);
void run(const CombaBackwardArgs& args, const Context& context = {});

std::size_t workspace_bytes(const CombaStepArgs& args);
void run(const CombaStepArgs& args, const Context& context = {});

}  // namespace longwave
