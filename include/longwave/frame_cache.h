#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

/// The history that video attention reads: each request's first `sink` frames and its newest ones,
/// C in all. A request is empty when its two counts are zero, so zeroing them resets it.
struct FrameCache {
  MutableTensorView k_cache;       ///< (B, C, S, NH, D); on a GPU, with rows aligned to 16 bytes
  MutableTensorView v_cache;       ///< like k_cache
  MutableTensorView frame_table;   ///< (B, C) int32, the slot of each cached frame, oldest first
  MutableTensorView cache_frames;  ///< (B) int32, the frames held
  MutableTensorView frames_seen;   ///< (B) int64, the frames appended, dropped ones included
  std::int64_t sink = 0;           ///< less than C
  /// (B, C) int64, zero at first. Each write of a slot adds 1 to its stamp, and so must any other
  /// change of its keys or values. A reset leaves the stamps alone.
  std::optional<MutableTensorView> stamps{};
  /// (B, C, NH, D), in the dtype of the frames. With it the cache is quantized to 8 bits: its pools
  /// are (B, C, NH, bytes) uint8, and all three have rows aligned to 16 bytes.
  std::optional<MutableTensorView> key_centres{};
  std::int64_t frame_tokens = 0;  ///< S, for a quantized cache
};

/// The last axes of a quantized cache's pools.
struct QuantizedFrameBytes {
  std::int64_t keys;
  std::int64_t values;
};

QuantizedFrameBytes quantized_frame_bytes(std::int64_t frame_tokens, std::int64_t head_dim);

/// Writes a chunk of whole frames into a cache. No cached frame moves.
///
/// Appending takes at most C - sink frames. It derives `frame_table` and `cache_frames` anew from
/// `frames_seen`, even for a chunk of no frames.
struct FrameWriteArgs {
  FrameCache cache;
  TensorView k;  ///< (B, CQ * S, NH, D)
  TensorView v;  ///< like k
  /// When absent, the chunk is appended. Otherwise it replaces the cached frames from this position
  /// on: 0 is the oldest and -1 the newest.
  std::optional<std::int64_t> start{};
};

/// Guards attention, in either pass, to the frames that a cache held earlier.
///
/// Give attention the earlier table, and `checked_frames` as its counts. A request whose frames
/// have been overwritten since gets -1 there on a GPU, which turns its results to NaN. On the CPU
/// and with LONGWAVE_CHECK=1 it throws std::invalid_argument.
struct FrameCheckArgs {
  TensorView frame_table;            ///< (B, C) int32, a copy from that earlier time
  TensorView cache_frames;           ///< (B) int32, likewise
  TensorView stamps;                 ///< (B, C) int64, likewise
  TensorView current_stamps;         ///< the cache's own
  MutableTensorView checked_frames;  ///< like cache_frames
};

/// Guards pools that have no stamps: hashes the keys and values of each token that attention reads.
/// Compare the results from before the forward pass and before the backward pass, on one device.
struct FrameChecksumArgs {
  TensorView k_cache;           ///< (B, NSLOT, S, NH, D)
  TensorView v_cache;           ///< like k_cache
  TensorView frame_table;       ///< (B, P) int32
  TensorView cache_frames;      ///< (B) int32
  MutableTensorView checksums;  ///< (B, P, S) int64; zero past the count, or for a bad slot
};

std::size_t workspace_bytes(const FrameWriteArgs& args);
void run(const FrameWriteArgs& args, const Context& context = {});

std::size_t workspace_bytes(const FrameCheckArgs& args);
void run(const FrameCheckArgs& args, const Context& context = {});

std::size_t workspace_bytes(const FrameChecksumArgs& args);
void run(const FrameChecksumArgs& args, const Context& context = {});

}  // namespace longwave
