// Tile sizes and grid sizes of the video attention kernels, chosen on the host. What depends on
// the frame counts is scheduled on the device: see scheduler/.
#pragma once

#include <cstdint>

#include "common/alignment.h"

namespace longwave::video {

/// The tile sizes and the grid of a persistent kernel.
struct Tiling {
  int queries;  ///< per output tile
  int keys;     ///< per key tile, which never spans two frames
  int blocks;

  /// The stream-K merge has one counter per block and 16 queries.
  [[nodiscard]] constexpr int counters() const { return blocks * queries / 16; }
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

/// Two blocks per SM. Where only one fits they run in two waves, which is safe because no block
/// waits for another.
constexpr int sm80_persistent_blocks(int multiprocessors) { return 2 * multiprocessors; }

}  // namespace longwave::video
