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
constexpr bool needs_prepare_pass(int key_dim) { return key_dim > 128; }

/// What a prepare pass stores for a chunk of one head.
inline constexpr std::int64_t kPreparedBytes = 17'536;

struct Problem {
  std::int64_t heads;  ///< of all sequences together
  std::int64_t chunks;
  int key_dim;  ///< 64, 128 or 256
  int value_dim;
  int multiprocessors;
  bool may_split = true;
  bool may_overlap = false;
  bool is_backward = false;  ///< two recurrences run side by side, in narrow blocks
  bool may_prepare = false;
  int key_elements = 0;  ///< of Q, K and P that a token has, for each value head
  bool may_pair = false;
  bool has_p = false;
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
  /// Of each head and recurrence. They do the WY transform of a single segment beside its narrow
  /// blocks, on multiprocessors that those leave idle.
  int prepare_blocks = 0;
  int prepare_lead = 0;  ///< the chunks by which they may be ahead; at least `prepare_blocks`
  /// Forward, with three segments or more: the output of the first is computed beside the summaries
  /// of the others, and it needs none itself. The backward pass always does so.
  bool early_first = false;
};

/// Whether the blocks of a head share its WY transform two by two. The columns are those of the
/// values and, in a summary, of the transition matrix; a backward pair has only one kind.
constexpr bool is_paired(const Problem& problem, int columns, bool wide) {
  const auto is_even = [&](int count) { return ceil_div(count, wide ? 128 : 64) % 2 == 0; };
  // With P, a backward pass that fills the GPU is bound by memory, and loses 3% in pairs.
  const bool loses = problem.is_backward && problem.has_p && problem.key_dim > 64 &&
                     problem.heads * problem.value_dim > 24 * problem.multiprocessors;
  return problem.may_pair && !loses && is_even(columns) &&
         (!problem.is_backward || is_even(problem.value_dim));
}

/// A model of the time, in tenths of a microsecond, fitted to an H100.
class TimeModel {
 public:
  constexpr explicit TimeModel(const Problem& problem) : problem_(problem) {}

  [[nodiscard]] constexpr std::int64_t time(const Plan& plan) const {
    if (plan.prepare_blocks == 0) {
      return recurrence_time(plan);
    }
    const std::int64_t recurrence = problem_.is_backward ? 14 : 10;
    return 2 * kStart + problem_.chunks * std::max({recurrence, step_bytes() / kBandwidth,
                                                    kPrepareChunk / plan.prepare_blocks});
  }

  /// The plan with a prepare pass beside the recurrence, if the blocks of both fit the GPU
  /// together, and its results fit 1 GiB. Two prepare blocks a head keep up with it. Six chunks of
  /// lead hide most of the hand-over's latency, and twelve all of it, but those pay only while L2
  /// holds them.
  [[nodiscard]] constexpr std::optional<Plan> beside_plan() const {
    const std::int64_t idle =
        problem_.multiprocessors / recurrences() - blocks(problem_.value_dim, false);
    if (idle < problem_.heads ||
        recurrences() * problem_.heads * problem_.chunks > (1 << 30) / kPreparedBytes) {
      return std::nullopt;
    }
    return Plan{.wide_summaries = false,
                .wide = false,
                .segment_chunks = problem_.chunks,
                .prepare_blocks = idle < 2 * problem_.heads ? 1 : 2,
                .prepare_lead = 12 * step_bytes() <= kUsableL2 ? 12 : 6};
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

  /// Whether the summaries of later segments run in wide pairs, and so take no more blocks than
  /// their results do.
  [[nodiscard]] constexpr bool has_wide_later_summaries() const {
    Problem forward = problem_;
    forward.is_backward = false;
    return TimeModel(forward).has_wide_pairs(problem_.key_dim + problem_.value_dim);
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
  static constexpr std::int64_t kWidePairStart = 90;  ///< more than that of other blocks
  static constexpr std::int64_t kScanStart = 100;
  static constexpr std::int64_t kScanStep = 21;
  static constexpr std::int64_t kPrepareChunk = 13;
  static constexpr std::int64_t kBandwidth = 220'000;  ///< bytes in that unit of time
  static constexpr std::int64_t kUsableL2 = 30'000'000;

  [[nodiscard]] constexpr std::int64_t recurrence_time(const Plan& plan) const {
    const std::int64_t chunk = chunk_time(plan.wide);
    const std::int64_t chunks = plan.segment_chunks;
    const std::int64_t segments = ceil_div(problem_.chunks, chunks);
    const std::int64_t outputs = recurrences() * blocks(problem_.value_dim, plan.wide);
    const std::int64_t output_time = kStart + chunks * chunk;
    const int summary_columns = problem_.value_dim + (segments > 2 ? problem_.key_dim : 0);
    const std::int64_t summary_time =
        kStart + chunks * summary_chunk_time(summary_columns, plan.wide_summaries) / 4;
    // Backward, the reverse pass beside them ends later anyway.
    const bool has_pairs =
        plan.wide_summaries && has_wide_later_summaries() && !problem_.is_backward;
    const std::int64_t scan_time = segments < 3
                                       ? 0
                                       : kScanStart + (has_pairs ? kWidePairStart : 0) +
                                             (segments - 2) * (kScanStep * problem_.key_dim / 128);
    if (segments == 1) {
      return waves(outputs) * output_time;
    }
    const std::int64_t each = blocks(summary_columns, plan.wide_summaries);
    if (problem_.is_backward) {
      // Each direction runs all segments but one for their summaries, and all but one again.
      const std::int64_t summaries = segments * outputs / 2 + (segments - 2) * each;
      const std::int64_t bytes = (segments - 1) * chunks * recurrence_bytes();
      return waves(summaries) * output_time + kStart + std::max(scan_time, kScanStart) +
             std::max(waves((segments - 1) * outputs) * output_time, kStart + bytes / kBandwidth);
    }
    if (plan.early_first) {
      return waves(outputs + (segments - 2) * each) * std::max(summary_time, output_time) +
             scan_time + waves((segments - 1) * outputs) * output_time;
    }
    if (plan.overlapped) {
      return std::max(output_time, summary_time + kStart + (problem_.chunks - chunks) * chunk);
    }
    // A first segment needs no transition matrix, but a wide pair finds it anyway.
    const std::int64_t summaries =
        (segments - 2) * each + (plan.wide_summaries && has_wide_pairs(summary_columns)
                                     ? each
                                     : blocks(problem_.value_dim, plan.wide_summaries));
    return waves(summaries) * summary_time + waves(segments * outputs) * output_time + scan_time;
  }

  [[nodiscard]] constexpr std::int64_t recurrences() const { return problem_.is_backward ? 2 : 1; }
  [[nodiscard]] constexpr std::int64_t narrow_chunk_time(int columns) const {
    const bool waits_for_memory = waves(blocks(problem_.value_dim, false)) > 1;
    const std::int64_t paired = problem_.key_dim / 64 + (problem_.is_backward ? 15
                                                         : waits_for_memory   ? 14
                                                                              : 12);
    return is_paired(problem_, columns, false) ? paired : 12 + problem_.key_dim * 3 / 64;
  }
  [[nodiscard]] constexpr std::int64_t chunk_time(bool wide) const {
    return wide ? 28 : narrow_chunk_time(problem_.value_dim);
  }
  [[nodiscard]] constexpr bool has_wide_pairs(int columns) const {
    return problem_.key_dim == 128 && is_paired(problem_, columns, true);
  }
  /// Four times that of a chunk.
  [[nodiscard]] constexpr std::int64_t summary_chunk_time(int columns, bool wide) const {
    return !wide ? 3 * narrow_chunk_time(columns) : has_wide_pairs(columns) ? 65 : 84;
  }
  /// What the recurrences move, for a chunk of each head.
  [[nodiscard]] constexpr std::int64_t recurrence_bytes() const {
    const std::int64_t rows = 2 * kChunk + (problem_.is_backward ? problem_.key_dim : 0);
    return recurrences() * problem_.heads *
           (2 * kChunk * problem_.key_elements + 2 * rows * problem_.value_dim);
  }
  /// With a prepare pass beside them.
  [[nodiscard]] constexpr std::int64_t step_bytes() const {
    return recurrence_bytes() + recurrences() * problem_.heads * kPreparedBytes;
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
  std::int64_t best_time = model.time(best);
  const auto consider = [&](const std::optional<Plan>& plan) {
    if (const std::int64_t time = plan ? model.time(*plan) : best_time; time < best_time) {
      best = *plan;
      best_time = time;
    }
  };
  const std::int64_t most_segments =
      problem.may_split ? std::min(problem.multiprocessors / problem.heads, problem.chunks) : 1;
  for (std::int64_t segments = 2; segments <= most_segments; ++segments) {
    const std::int64_t chunks = ceil_div(problem.chunks, segments);
    consider(Plan{false, wide, chunks});
    const bool has_later_summaries =
        !wide && ceil_div(problem.chunks, chunks) > 2 && model.has_wide_later_summaries();
    if (!problem.is_backward || has_later_summaries) {
      consider(Plan{true, wide, chunks});
    }
    if (!problem.is_backward && has_later_summaries) {
      consider(Plan{
          .wide_summaries = true, .wide = false, .segment_chunks = chunks, .early_first = true});
    }
  }
  if (problem.may_split && problem.may_overlap) {
    consider(model.overlapped_plan(wide));
  }
  if (problem.may_prepare && !wide) {
    consider(model.beside_plan());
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

/// The blocks that share a segment and head in the portable prepare pass, if `resident` fit the
/// GPU. A block's prologue takes about as long as a chunk, so few whole waves are best.
constexpr int prepare_slices(std::int64_t segment_heads, std::int64_t segment_chunks,
                             int resident) {
  const auto time = [&](std::int64_t slices) {
    return ceil_div(slices * segment_heads, resident) * (1 + ceil_div(segment_chunks, slices));
  };
  std::int64_t best = 1;
  for (int waves = 1; waves <= 4; ++waves) {
    const std::int64_t slices = std::max<std::int64_t>(waves * resident / segment_heads, 1);
    best = time(slices) < time(best) ? slices : best;
  }
  return static_cast<int>(best);
}

/// The key heads that the backward pass takes at a time, so that it holds only their states. They
/// are as few as keep the waves of the recurrences' blocks from growing, and give the gradient
/// kernel enough chunks to hide its ramp.
constexpr std::int64_t backward_key_heads(const Problem& all, std::int64_t key_heads) {
  constexpr std::int64_t kLeastChunksPerMultiprocessor = 60;
  const auto waves = [&](std::int64_t slabs) {
    return slabs * ceil_div(2 * all.heads / slabs * ceil_div(all.value_dim, 64),
                            std::int64_t{all.multiprocessors});
  };
  std::int64_t slabs = std::min(
      key_heads, all.heads * all.chunks / (kLeastChunksPerMultiprocessor * all.multiprocessors));
  while (slabs > 1 && (key_heads % slabs != 0 || waves(slabs) > waves(1))) {
    --slabs;
  }
  return key_heads / std::max<std::int64_t>(slabs, 1);
}

}  // namespace longwave::comba
