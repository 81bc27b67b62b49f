// Paged attention and attention over a clip, in the one form that the GPU launchers take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "longwave/tensor.h"
#include "video/clip.h"

namespace longwave::video {

struct FrameTable {
  TensorView slots;
  TensorView counts;
  std::optional<TensorView> bias{};
};

/// All rows are aligned.
struct Attention {
  TensorView q, k, v;
  /// The earlier frames: pools (pools, NSLOT, S, NH, D), one or one for each request. In a clip
  /// they are like k and v, or are those.
  TensorView k_past, v_past;
  FrameTable table{};
  Clip* clip = nullptr;  ///< in the place of the table
  std::int64_t frame_tokens = 0;
  float scale = 0;

  /// Typical numbers of adjacent queries and of adjacent keys, for the choice of tiles.
  [[nodiscard]] std::int64_t chunk_tokens() const {
    return clip != nullptr ? q.shape[1] / std::ssize(clip->chunks()) : q.shape[1];
  }
  [[nodiscard]] std::int64_t key_run_tokens() const {
    if (clip == nullptr) {
      return frame_tokens;
    }
    const auto& keys = clip->chunks().back().keys;
    return std::max(keys[Chunk::kWindow].count, keys[Chunk::kOwn].count);
  }
};

struct ForwardCall : Attention {
  MutableTensorView o;
  std::optional<MutableTensorView> lse;
};

/// `k_past` and `v_past` are 8-bit pools (quantized/pools.h).
struct QuantizedCall : ForwardCall {
  TensorView key_centres;
};

struct BackwardCall : Attention {
  TensorView o, lse, d_o;
  std::optional<TensorView> d_lse;
  MutableTensorView d_q, d_k, d_v;
  std::optional<MutableTensorView> d_k_past, d_v_past;
};

}  // namespace longwave::video
