// Where a rolling cache keeps each frame. Frames are numbered from 0 as they are appended. The
// first `sink` keep a slot each, and the other slots are a circular buffer for the later ones, so
// the whole table follows from the number of frames seen.
#pragma once

#include <algorithm>
#include <cstdint>

#include "longwave/frame_cache.h"

namespace longwave::frame_cache {

inline constexpr int kNoSlot = -1;
/// Leaves room to add a chunk without overflow.
inline constexpr std::int64_t kMostFramesSeen = std::int64_t{1} << 62;

constexpr bool is_frame_count(std::int64_t seen) { return seen >= 0 && seen <= kMostFramesSeen; }

struct Window {
  std::int64_t capacity;
  std::int64_t sink;

  [[nodiscard]] constexpr int held(std::int64_t seen) const {
    return static_cast<int>(std::min(seen, capacity));
  }

  [[nodiscard]] constexpr int slot_of(std::int64_t frame) const {
    return static_cast<int>(frame < sink ? frame : sink + (frame - sink) % (capacity - sink));
  }

  /// The table: the slot of the frame at `position` among those held, oldest first.
  [[nodiscard]] constexpr int slot_at(std::int64_t position, std::int64_t seen) const {
    if (position < 0 || position >= held(seen)) {
      return kNoSlot;
    }
    const std::int64_t dropped = seen - held(seen);
    return slot_of(position < sink ? position : position + dropped);
  }
};

/// Where the frames of a chunk go.
struct Placement {
  Window window;
  bool appends;
  std::int64_t start;

  static Placement of(const FrameWriteArgs& args) {
    return {{args.cache.k_cache.shape[1], args.cache.sink}, !args.start, args.start.value_or(0)};
  }

  /// The slot for the chunk's frame `index`. Even for an invalid `seen`, it is inside the pool or
  /// kNoSlot.
  [[nodiscard]] constexpr int slot(std::int64_t index, std::int64_t seen) const {
    if (!is_frame_count(seen)) {
      return kNoSlot;
    }
    if (appends) {
      return window.slot_of(seen + index);
    }
    return window.slot_at((start < 0 ? window.held(seen) + start : start) + index, seen);
  }
};

inline std::int64_t frame_tokens_of(const FrameCache& cache) {
  return cache.key_centres ? cache.frame_tokens : cache.k_cache.shape[2];
}

inline std::int64_t frames_in_chunk(const FrameWriteArgs& args) {
  return args.k.shape[1] / frame_tokens_of(args.cache);
}

}  // namespace longwave::frame_cache
