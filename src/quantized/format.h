// The 8-bit frame format: where one head of one frame keeps its keys and values. It is stored in
// state dicts (version 2), and is the same on every device.
//
//     key   = centre[channel] + scale[tile][group of the token] * INT8
//     value = scale[tile][channel] * (UINT8 - 128)
//
// Both are the K-major B operands of 8-bit MMAs, in core matrices of 8 rows by 16 bytes, so values
// are transposed. A tile is a run of bytes that needs no tensor map. Padding is unspecified, but
// for the channels of keys, where it is zero.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/alignment.h"
#include "common/strided.h"

namespace longwave::quantized {

/// Keeps a frame's bytes within an int.
inline constexpr std::int64_t kMostFrameTokens = 1 << 22;
inline constexpr int kLargestCode = 127;
/// The zero point. With it P V cannot be negative.
inline constexpr int kValueZero = 128;

inline constexpr int kCoreRows = 8;
inline constexpr int kCoreBytes = 16;

/// The tokens of a tile. Frames of 880 and 1,560 tokens nearly fill tiles of 224.
inline constexpr int kNarrowTile = 128;
inline constexpr int kWideTiles[] = {224, 256};
/// Wider heads leave no registers for the scores of a wide tile.
inline constexpr int kWideTileHeadDim = 128;

/// The four lanes that share a row of an accumulator have different columns. So each can give its
/// keys a scale of their own, at no cost.
inline constexpr int kKeyGroups = 4;
constexpr int key_group(int token) { return token / 2 % kKeyGroups; }

/// Reorders each 16 columns of an accumulator so that a lane's four are adjacent. In this order P
/// is an A operand without a shuffle, and a lane loads its channels' scales as one vector.
constexpr int lane_order(int column) {
  return column / 16 * 16 + key_group(column) * 4 + column / 8 % 2 * 2 + column % 2;
}

/// Of numbers with this largest magnitude. Its reciprocal is finite, and NaN stays NaN.
constexpr float scale_of(float largest) { return largest * (1.0F / kLargestCode) + 0x1p-126F; }

/// Of a group of keys, from its largest magnitude and its tile's. Attention takes a row's maximum
/// over all groups. So one without keys gets the largest scale, which keeps its masked scores the
/// lowest, and a key that is not finite turns all of them to NaN.
constexpr float key_scale_of(float of_group, float of_tile, bool has_keys) {
  return scale_of(has_keys ? of_group : of_tile) + 0 * of_tile;
}

/// Any centre is exact, so it is the mean of only so many keys.
inline constexpr int kCentreSamples = 64;

/// Offsets count bytes from the start of the head's keys, or of its values. Scales are fp32.
struct Format {
  int tokens;
  int head_dim;
  int tile_tokens;

  constexpr Format(std::int64_t frame_tokens, std::int64_t channels)
      : tokens(static_cast<int>(frame_tokens)),
        head_dim(static_cast<int>(channels)),
        tile_tokens(head_dim <= kWideTileHeadDim ? cheapest_tile(tokens) : kNarrowTile) {}

  [[nodiscard]] constexpr int tiles() const { return ceil_div(tokens, tile_tokens); }
  [[nodiscard]] constexpr int tokens_of(int tile) const {
    return std::min(tokens - tile * tile_tokens, tile_tokens);
  }
  [[nodiscard]] constexpr int padded_dim() const { return round_up(head_dim, kCoreBytes); }

  /// The bytes that so many tokens take, from the start of a tile.
  [[nodiscard]] constexpr int key_bytes_of(int count) const {
    return round_up(count, kCoreRows) * padded_dim();
  }
  [[nodiscard]] constexpr int value_bytes_of(int count) const {
    return round_up(count, kCoreBytes) * head_dim;
  }

  [[nodiscard]] constexpr int key(int token, int channel) const {
    return token / kCoreRows * kCoreRows * padded_dim() +
           (channel / kCoreBytes * kCoreRows + token % kCoreRows) * kCoreBytes +
           channel % kCoreBytes;
  }
  [[nodiscard]] constexpr int value(int token, int channel) const {
    return (token / kCoreBytes * head_dim + channel) * kCoreBytes + lane_order(token % kCoreBytes);
  }
  [[nodiscard]] constexpr int key_scale(int tile, int group) const {
    return key_bytes_of(tokens) + 4 * (tile * kKeyGroups + group);
  }
  [[nodiscard]] constexpr int value_scale(int tile, int channel) const {
    return value_bytes_of(tokens) + 4 * (tile * padded_dim() + lane_order(channel));
  }

  /// Whole sectors of 32 bytes.
  [[nodiscard]] constexpr int key_bytes() const { return round_up(key_scale(tiles(), 0), 32); }
  [[nodiscard]] constexpr int value_bytes() const { return value_scale(tiles(), 0); }

  [[nodiscard]] constexpr int samples() const { return std::min(tokens, int{kCentreSamples}); }
  /// Evenly spread. In a long frame none is its first token, which is often an outlier.
  [[nodiscard]] constexpr int sampled_token(int sample) const {
    return (2 * sample + 1) * tokens / (2 * samples());
  }

 private:
  /// In attention, a tile's fixed cost equals that of 128 keys.
  static constexpr int cheapest_tile(int frame_tokens) {
    return std::min({kNarrowTile, kWideTiles[0], kWideTiles[1]}, [&](int a, int b) {
      return ceil_div(frame_tokens, a) * (a + 128) < ceil_div(frame_tokens, b) * (b + 128);
    });
  }
};

}  // namespace longwave::quantized
