// Tile sizes and grid sizes of the video attention kernels, chosen on the host. What depends on
// the frame counts is scheduled on the device: see scheduler/.
#pragma once

#include <cstdint>
#include <optional>

#include "common/alignment.h"
#include "common/sequences.h"
#include "longwave/tensor.h"

namespace longwave::video {

/// The tile sizes and the grid of a persistent kernel.
struct Tiling {
  int queries;  ///< per output tile
  int keys;     ///< per key tile, which never spans two slots
  int blocks;
  bool splits_chunk = false;  ///< the chunk's keys are tiled frame by frame too
};

/// Whether tiles of `keys` pad a frame no more than tiles of `other_keys` do.
constexpr bool pads_no_more(std::int64_t frame_tokens, std::int64_t keys, std::int64_t other_keys) {
  return round_up(frame_tokens, keys) <= round_up(frame_tokens, other_keys);
}

/// Keys per tile of the Hopper forward kernel at D = 128: the wider tile, unless it pads more.
constexpr int sm90_forward_keys_d128(std::int64_t frame_tokens) {
  return pads_no_more(frame_tokens, 176, 128) ? 176 : 128;
}

/// The same for the Hopper dQ kernel.
constexpr int sm90_dq_keys_d128(std::int64_t frame_tokens) {
  return pads_no_more(frame_tokens, 128, 112) ? 128 : 112;
}

/// Whether the Hopper forward kernel is faster with tiles of 64 queries and 64 keys. It then has
/// half the rate, but small frames and chunks pad less.
constexpr bool prefers_small_tiles(std::int64_t queries, std::int64_t frame_tokens,
                                   const Tiling& large) {
  const auto padded = [&](std::int64_t tile_queries, std::int64_t tile_keys) {
    return round_up(queries, tile_queries) * round_up(frame_tokens, tile_keys);
  };
  return 2 * padded(64, 64) <= padded(large.queries, large.keys);
}

/// The heads whose key tiles the fused backward kernel takes together; 0 if even all are too few.
///
/// A head's key tiles add to dQ in turn, so each trails the one before by about one step of its
/// `steps`. The multiprocessors that share a head must be few beside those steps. More heads than
/// that would only crowd L2.
constexpr int fused_heads_together(int heads, std::int64_t steps, int multiprocessors) {
  int together = 1;
  while (together < heads && (heads % together != 0 || together * steps < 3 * multiprocessors)) {
    ++together;
  }
  return 2 * together * steps >= 3 * multiprocessors ? together : 0;
}

/// A batch (B, T, NH, D) as (1, tokens, NH, D), in which its rows start `batch_tokens` apart.
struct OneRow {
  TensorView view;
  std::int64_t batch_tokens;
};

/// `view` has positive strides.
constexpr std::optional<OneRow> as_one_row(TensorView view) {
  const auto [batch, tokens, heads, head_dim, unused] = view.shape;
  if (tokens == 1) {
    view.strides[1] = view.strides[0];
  }
  if (batch > 1 && view.strides[0] % view.strides[1] != 0) {
    return std::nullopt;
  }
  const std::int64_t batch_tokens = batch > 1 ? view.strides[0] / view.strides[1] : tokens;
  view.shape[0] = 1;
  view.shape[1] = (batch - 1) * batch_tokens + tokens;
  return view.shape[1] <= kMaxTokens ? std::optional(OneRow{view, batch_tokens}) : std::nullopt;
}

/// Two blocks per SM. Where only one fits, the first wave claims all the work.
constexpr int sm80_persistent_blocks(int multiprocessors) { return 2 * multiprocessors; }

}  // namespace longwave::video
