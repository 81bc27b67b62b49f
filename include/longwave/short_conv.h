#pragma once

#include <cstddef>
#include <optional>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

inline constexpr int kShortConvMaxWidth = 4;

/// The causal depthwise convolution ahead of a recurrent operator, computed in fp32:
///
///     y[t] = silu(bias + sum over i of weight[:, i] x[t - W + 1 + i])
///
/// The N sequences are the rows of the batch, or what `cu_seqlens` packs into its one row. Inputs
/// ahead of a sequence's start are zero, or come from `state`.
struct ShortConvArgs {
  /// (B, T, C), or (B, T, G, C / G) for channels that lie in groups, as the slices of a projection
  /// that is interleaved by head do.
  TensorView x;
  TensorView weight;                 ///< (C, W) in any floating dtype, W from 2 to 4
  std::optional<TensorView> bias{};  ///< (C) in any floating dtype
  MutableTensorView y;               ///< like x; zero past the end of `cu_seqlens`
  bool silu = true;
  std::optional<TensorView> cu_seqlens{};  ///< (N + 1) int32 or int64, rising from 0 to at most T
  /// (N, C, W - 1) in any floating dtype, or with `state_indices` a pool of any number of slots:
  /// the last inputs, oldest first. It is advanced in place, but not by a sequence of no tokens.
  std::optional<MutableTensorView> state{};
  /// (N) int32 or int64, each sequence's own slot. With -1, no slot changes and its output is zero.
  std::optional<TensorView> state_indices{};
  /// (N) bool. Where it is false, the sequence starts from zero whatever its slot holds.
  std::optional<TensorView> has_state{};
  /// `state` keeps W inputs, as the caches of transformers and flash-linear-attention do.
  bool wide_state = false;
};

/// The gradients of a call without a state. Each is like what it belongs to.
struct ShortConvBackwardArgs {
  TensorView x;
  TensorView weight;
  std::optional<TensorView> bias{};
  TensorView d_y;
  MutableTensorView d_x;  ///< zero past the end of `cu_seqlens`
  MutableTensorView d_weight;
  std::optional<MutableTensorView> d_bias{};  ///< if and only if there is a bias
  bool silu = true;
  std::optional<TensorView> cu_seqlens{};
};

std::size_t workspace_bytes(const ShortConvArgs& args);
void run(const ShortConvArgs& args, const Context& context = {});

std::size_t workspace_bytes(const ShortConvBackwardArgs& args);
void run(const ShortConvBackwardArgs& args, const Context& context = {});

}  // namespace longwave
