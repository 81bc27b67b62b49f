// Finds the frames that were overwritten after attention read them, on either device. A slot's
// stamp counts the writes to it.
#pragma once

#include <cstdint>

#include "common/strided.h"
#include "longwave/frame_cache.h"

namespace longwave::frame_cache {

/// A count that makes attention turn its request to NaN.
inline constexpr std::int32_t kStaleCount = -1;

struct FrameCheck {
  Strided table;
  Strided counts;
  Strided stamps;
  Strided current_stamps;
  MutableStrided checked_counts;
  std::int64_t capacity;

  static FrameCheck of(const FrameCheckArgs& args) {
    return {.table = Strided(args.frame_table),
            .counts = Strided(args.cache_frames),
            .stamps = Strided(args.stamps),
            .current_stamps = Strided(args.current_stamps),
            .checked_counts = MutableStrided(args.checked_frames),
            .capacity = args.frame_table.shape[1]};
  }

  /// For a position in [0, capacity). Counts and slots out of range are left to attention.
  [[nodiscard]] constexpr bool is_overwritten(std::int64_t request, std::int64_t position) const {
    const std::int32_t slot = *table.at<std::int32_t>(request, position);
    return position < *counts.at<std::int32_t>(request) && slot >= 0 && slot < capacity &&
           *stamps.at<std::int64_t>(request, slot) !=
               *current_stamps.at<std::int64_t>(request, slot);
  }

  constexpr void store_count(std::int64_t request, bool overwritten) const {
    *checked_counts.at<std::int32_t>(request) =
        overwritten ? kStaleCount : *counts.at<std::int32_t>(request);
  }
};

}  // namespace longwave::frame_cache
