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
};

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

std::size_t workspace_bytes(const FrameWriteArgs& args);
void run(const FrameWriteArgs& args, const Context& context = {});

}  // namespace longwave
