#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

/// Softmax attention of a new chunk of whole frames to its request's cached frames and to all of
/// the chunk itself. S is `frame_tokens`.
struct VideoAttentionArgs {
  TensorView q;             ///< (B, CQ * S, NH, D)
  TensorView k_new;         ///< like q
  TensorView v_new;         ///< like q
  TensorView k_cache;       ///< (B, NSLOT, S, NH, D), or (NSLOT, S, NH, D) for all requests
  TensorView v_cache;       ///< like k_cache
  TensorView frame_table;   ///< (B, P) int32, the slot of each cached frame
  TensorView cache_frames;  ///< (B) int32, how many entries of the table count
  std::int64_t frame_tokens = 0;
  MutableTensorView o;                     ///< like q
  std::optional<float> scale{};            ///< D^-0.5 when absent
  std::optional<TensorView> frame_bias{};  ///< (B, P) fp32, added to each cached frame's logits
  std::optional<MutableTensorView> lse{};  ///< (B, NH, CQ * S) fp32, log of the denominator
  /// Of a quantized FrameCache (longwave/frame_cache.h), whose pools k_cache and v_cache then are.
  std::optional<TensorView> key_centres{};
};

/// The gradients of a call, from those of its results. Members have the meaning of their namesakes
/// in VideoAttentionArgs, and each gradient has the shape and dtype of what it belongs to.
struct VideoAttentionBackwardArgs {
  TensorView q;
  TensorView k_new;
  TensorView v_new;
  TensorView k_cache;
  TensorView v_cache;
  TensorView frame_table;
  TensorView cache_frames;
  std::int64_t frame_tokens = 0;
  TensorView o;    ///< as the forward pass wrote it
  TensorView lse;  ///< likewise
  TensorView d_o;
  MutableTensorView d_q;
  MutableTensorView d_k_new;
  MutableTensorView d_v_new;
  std::optional<float> scale{};
  std::optional<TensorView> frame_bias{};
  std::optional<TensorView> d_lse{};             ///< zero when absent
  std::optional<MutableTensorView> d_k_cache{};  ///< zero in unused slots, like the next
  std::optional<MutableTensorView> d_v_cache{};
};

/// How a clip of F frames divides into chunks, and which earlier frames each chunk sees.
struct ClipLayout {
  std::int64_t frame_tokens = 0;
  /// The frames of every chunk but a shorter last one; or those of each, which add up to F.
  std::variant<std::int64_t, std::span<const std::int64_t>> chunk_frames{};
  /// A chunk sees the first `sink` earlier frames and the latest `capacity - sink`; all when
  /// absent.
  std::optional<std::int64_t> capacity{};
  std::int64_t sink = 0;
};

/// Softmax attention of each chunk of a clip to all of itself and to earlier frames: what a rollout
/// gives chunk by chunk.
struct BlockCausalArgs {
  TensorView q;  ///< (B, F * S, NH, D)
  TensorView k;  ///< like q
  TensorView v;  ///< like q
  ClipLayout layout;
  MutableTensorView o;                     ///< like q
  std::optional<TensorView> k_history{};   ///< like q; supplies the earlier frames in place of k
  std::optional<TensorView> v_history{};   ///< given if and only if k_history is
  std::optional<float> scale{};            ///< D^-0.5 when absent
  std::optional<MutableTensorView> lse{};  ///< (B, NH, F * S) fp32, log of the denominator
};

/// Members have the meaning of their namesakes in BlockCausalArgs and VideoAttentionBackwardArgs.
struct BlockCausalBackwardArgs {
  TensorView q;
  TensorView k;
  TensorView v;
  ClipLayout layout;
  TensorView o;
  TensorView lse;
  TensorView d_o;
  MutableTensorView d_q;
  MutableTensorView d_k;
  MutableTensorView d_v;
  std::optional<TensorView> k_history{};
  std::optional<TensorView> v_history{};
  std::optional<float> scale{};
  std::optional<TensorView> d_lse{};
  std::optional<MutableTensorView> d_k_history{};  ///< computed only if given, like the next
  std::optional<MutableTensorView> d_v_history{};
};

std::size_t workspace_bytes(const VideoAttentionArgs& args);
void run(const VideoAttentionArgs& args, const Context& context = {});

std::size_t workspace_bytes(const VideoAttentionBackwardArgs& args);
void run(const VideoAttentionBackwardArgs& args, const Context& context = {});

std::size_t workspace_bytes(const BlockCausalArgs& args);
void run(const BlockCausalArgs& args, const Context& context = {});

std::size_t workspace_bytes(const BlockCausalBackwardArgs& args);
void run(const BlockCausalBackwardArgs& args, const Context& context = {});

}  // namespace longwave
