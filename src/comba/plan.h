// How Comba's work is spread over blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "common/strided.h"

namespace longwave::comba {

inline constexpr int kChunk = 64;

/// Up to so many tokens, the time is that of moving the state, which the recurrent kernel does
/// fastest.
inline constexpr int kShortTokens = 8;

/// With 256 keys, a block has no room for both the WY transform and the state recurrence, so a
/// prepare pass does the first.
constexpr bool has_prepare_pass(int key_dim) { return key_dim > 128; }

struct Problem {
  std::int64_t heads;  ///< of all sequences together
  std::int64_t chunks;
  int key_dim;  ///< 64, 128 or 256
  int value_dim;
  int multiprocessors;
  bool may_split = true;
  bool may_overlap = false;
  bool is_backward = false;  ///< two recurrences run side by side, in narrow blocks
};

/// What a varlen batch turns out to hold.
struct Load {
  int sequences;    ///< that are not empty
  int chunks;       ///< of those that the chunk kernel runs
  int most_chunks;  ///< of one of them
};

/// Blocks are narrow, with 64 value columns, or wide, with 128. A wide one reads the keys and
/// does the WY transform once for twice the columns; narrow ones are faster, and fill a GPU sooner.
struct Plan {
  bool wide_summaries;
  bool wide;
  std::int64_t segment_chunks;
  /// There are two segments, and the output of the first is computed beside its summary. So that
  /// both segments end together, the first is the longer.
  bool overlapped = false;
};

/// A model of the time, in tenths of a microsecond, fitted to an H100.
class TimeModel {
 public:
  constexpr explicit TimeModel(const Problem& problem) : problem_(problem) {}

  [[nodiscard]] constexpr std::int64_t time(const Plan& plan) const {
    const std::int64_t chunks = plan.segment_chunks;
    const std::int64_t segments = ceil_div(problem_.chunks, chunks);
    if (problem_.is_backward) {
      return backward_time(segments, chunks);
    }
    const std::int64_t outputs = blocks(problem_.value_dim, plan.wide);
    const std::int64_t output_time = kStart + chunks * chunk_time(plan.wide);
    const std::int64_t summary_time = kStart + chunks * chunk_time(plan.wide_summaries) * 3 / 4;
    if (segments == 1) {
      return waves(outputs) * output_time;
    }
    if (plan.overlapped) {
      const std::int64_t rest = kStart + (problem_.chunks - chunks) * chunk_time(plan.wide);
      return std::max(output_time, summary_time + rest);
    }
    const std::int64_t summaries =
        blocks(problem_.value_dim, plan.wide_summaries) +
        (segments - 2) * blocks(problem_.key_dim + problem_.value_dim, plan.wide_summaries);
    return waves(summaries) * summary_time + waves(segments * outputs) * output_time +
           (segments - 2) * (kScanStep * problem_.key_dim / 128);
  }

  /// The overlapped plan, if the blocks of both passes fit the GPU together.
  [[nodiscard]] constexpr std::optional<Plan> overlapped_plan(bool wide) const {
    const std::int64_t first =
        (problem_.chunks * chunk_time(wide) + kStart) * 4 / (5 * chunk_time(wide));
    if (waves(2 * blocks(problem_.value_dim, wide)) > 1 || first >= problem_.chunks) {
      return std::nullopt;
    }
    return Plan{wide, wide, first, true};
  }

  /// Splits shorten only the longest sequence. That pays unless the rest of the batch keeps the
  /// GPU busy for as long.
  [[nodiscard]] constexpr bool splits_pay(const Plan& plan, const Load& load) const {
    const std::int64_t chunk = chunk_time(plan.wide);
    const std::int64_t work = (load.chunks * chunk + load.sequences * kStart) *
                              blocks(problem_.value_dim, plan.wide) / problem_.multiprocessors;
    const std::int64_t segment = plan.segment_chunks * chunk;
    return load.most_chunks * chunk >
           (problem_.is_backward ? segment + std::max(segment, 2 * work) : work + segment / 2);
  }

 private:
  static constexpr std::int64_t kStart = 50;
  static constexpr std::int64_t kScanStep = 30;

  /// Each direction runs all segments but one for their summaries, and all but one again.
  [[nodiscard]] constexpr std::int64_t backward_time(std::int64_t segments,
                                                     std::int64_t chunks) const {
    const std::int64_t both = 2 * blocks(problem_.value_dim, false);
    const std::int64_t segment_time = kStart + chunks * chunk_time(false);
    if (segments == 1) {
      return waves(both) * segment_time;
    }
    const std::int64_t results = (segments - 1) * both;
    const std::int64_t summaries = results + (segments - 2) * blocks(problem_.key_dim, false);
    return (waves(summaries) + waves(results)) * segment_time +
           2 * (kStart + (segments - 2) * (kScanStep * problem_.key_dim / 128));
  }

  [[nodiscard]] constexpr std::int64_t chunk_time(bool wide) const {
    return wide ? 28 : 12 + problem_.key_dim * 3 / 64;
  }
  [[nodiscard]] constexpr std::int64_t blocks(int columns, bool wide) const {
    return problem_.heads * ceil_div(columns, wide ? 128 : 64);
  }
  [[nodiscard]] constexpr std::int64_t waves(std::int64_t blocks) const {
    return ceil_div(blocks, problem_.multiprocessors);
  }

  Problem problem_;
};

/// The quickest plan with blocks of the given width. There are never more segments of all heads
/// than multiprocessors, which bounds the workspace.
constexpr Plan make_plan(const Problem& problem, bool wide) {
  const TimeModel model(problem);
  Plan best{false, wide, problem.chunks};
  for (std::int64_t segments = 2;
       problem.may_split && segments * problem.heads <= problem.multiprocessors; ++segments) {
    for (const bool wide_summaries : {false, true}) {
      const Plan plan{wide_summaries, wide, ceil_div(problem.chunks, segments)};
      if (model.time(plan) < model.time(best)) {
        best = plan;
      }
    }
  }
  if (problem.may_split && problem.may_overlap) {
    const Plan plan = model.overlapped_plan(wide).value_or(best);
    best = model.time(plan) < model.time(best) ? plan : best;
  }
  return best;
}

constexpr Plan make_plan(const Problem& problem) {
  const TimeModel model(problem);
  const Plan narrow = make_plan(problem, false);
  const Plan wide = make_plan(problem, true);
  return model.time(wide) < model.time(narrow) ? wide : narrow;
}

/// The host does not know the lengths of a varlen batch. The width suits even ones; the splits
/// suit one long one, and cost nothing where they fall into short ones.
constexpr Plan make_packed_plan(const Problem& as_one_sequence, std::int64_t sequences) {
  Problem even = as_one_sequence;
  even.heads *= sequences;
  even.chunks = ceil_div(even.chunks, sequences);
  return make_plan(as_one_sequence, make_plan(even).wide);
}

}  // namespace longwave::comba
