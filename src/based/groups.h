// How a sequence is cut into groups that run side by side.
#pragma once

#include <algorithm>
#include <cstdint>

#include "device/strided.h"

namespace longwave::based {

/// Tokens that attend to each other directly; earlier ones are seen through their moments.
inline constexpr int kChunk = 128;

struct Groups {
  int count;
  int chunks;  ///< of each but the last
};

/// The cut that ends soonest, for `columns` independent sequences and a block a multiprocessor. It
/// depends on sizes alone, so sums keep their order. There are at most `most_blocks` groups in all.
constexpr Groups choose_groups(std::int64_t columns, std::int64_t length, int multiprocessors,
                               int most_blocks) {
  // In quarters of the time that a chunk's replay takes.
  constexpr int kReplay = 4;
  constexpr int kSummary = 2;
  constexpr int kStart = 2;
  constexpr int kExtraKernels = 4;

  const auto chunks = static_cast<int>(device::ceil_div(length, kChunk));
  const auto time = [&](const Groups& groups) {
    const auto pass = [&](int count, std::int64_t cost) {
      return device::ceil_div(columns * count, multiprocessors) * (kStart + cost * groups.chunks);
    };
    return pass(groups.count, kReplay) + pass(groups.count - 1, kSummary) +
           (groups.count > 1 ? kExtraKernels : 0);
  };
  Groups best{1, chunks};
  for (int count = 2; count <= std::min<std::int64_t>(chunks, most_blocks / columns); ++count) {
    const int size = device::ceil_div(chunks, count);
    const Groups candidate{device::ceil_div(chunks, size), size};
    if (time(candidate) < time(best)) {
      best = candidate;
    }
  }
  return best;
}

}  // namespace longwave::based
