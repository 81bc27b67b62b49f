#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

inline constexpr int kBasedMaxKeyDim = 128;
inline constexpr int kBasedMaxStateKeyDim = 32;  ///< in a call with a state
inline constexpr int kBasedMaxValueDim = 256;

/// The rows of a head's state: one for each pair a <= b in 0..K.
constexpr std::int64_t based_state_rows(std::int64_t key_dim) {
  return (key_dim + 1) * (key_dim + 2) / 2;
}

/// Causal linear attention with a second-order Taylor weight. With s = scale q_i . k_j and
/// w = 1 + s + s^2 / 2,
///
///     o_i = (sum over j <= i of w v_j) / (sum over j <= i of w + 1e-6)
struct BasedArgs {
  TensorView q;                  ///< (B, T, H, K)
  TensorView k;                  ///< (B, T, H, K)
  TensorView v;                  ///< (B, T, H, V)
  MutableTensorView o;           ///< like v; zero past the end of `cu_seqlens`
  std::optional<float> scale{};  ///< K^-0.5 when absent
  bool use_norm = true;          ///< false leaves the division out
  /// fp32 (N, H, (K + 1)(K + 2) / 2, V + 1), with N the number of sequences. With x = (1, k) and
  /// y = (v, 1), the rows are the sums over tokens of x_a x_b y for a <= b, ordered by a, then b.
  std::optional<TensorView> initial_state{};
  std::optional<MutableTensorView> final_state{};  ///< like initial_state
  /// (N + 1) int32 or int64: the bounds of sequences packed into a batch of one.
  std::optional<TensorView> cu_seqlens{};
  /// (B, T, H) fp32, with use_norm: what each output was divided by. The backward pass needs it.
  std::optional<MutableTensorView> denominators{};
};

/// The gradients of a call with BasedArgs.
struct BasedBackwardArgs {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView o;           ///< as the forward call wrote it
  TensorView d_o;         ///< like o
  MutableTensorView d_q;  ///< like q
  MutableTensorView d_k;  ///< like k
  MutableTensorView d_v;  ///< like v
  std::optional<float> scale{};
  /// As the forward call wrote them; absent if it was without use_norm.
  std::optional<TensorView> denominators{};
  std::optional<TensorView> initial_state{};
  std::optional<TensorView> d_final_state{};
  std::optional<MutableTensorView> d_initial_state{};
  std::optional<TensorView> cu_seqlens{};
};

/// Decoding: one or a few tokens, on states that it updates in place. Members have the meaning of
/// their namesakes in BasedArgs.
struct BasedStepArgs {
  TensorView q;
  TensorView k;
  TensorView v;
  MutableTensorView o;
  std::optional<float> scale{};
  bool use_norm = true;
  MutableTensorView state;  ///< one for each row of the batch, or with `state_indices` a pool
  /// (B) int32 or int64, each request's own slot. With -1, no slot changes and its output is zero.
  std::optional<TensorView> state_indices{};
};

std::size_t workspace_bytes(const BasedArgs& args);
void run(const BasedArgs& args, const Context& context = {});

std::size_t workspace_bytes(const BasedBackwardArgs& args);
void run(const BasedBackwardArgs& args, const Context& context = {});

std::size_t workspace_bytes(const BasedStepArgs& args);
void run(const BasedStepArgs& args, const Context& context = {});

}  // namespace longwave
