#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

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
};

std::size_t workspace_bytes(const VideoAttentionArgs& args);
void run(const VideoAttentionArgs& args, const Context& context = {});

}  // namespace longwave
