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
};

/// What a varlen batch turns out to hold.
struct Load {
  int sequences;    ///< that are not empty
  int chunks;       ///< of those that the chunk kernel runs
  int most_chunks;  ///< of one of them
};

/// With few heads the WY transform sets the pace of a narrow block, and a prepare pass can do it on
/// other multiprocessors.
enum class Prepare : std::uint8_t {
  kNone,    ///< but K = 256 and the sm80 kernels always have one ahead
  kAhead,   ///< on all of them, before the recurrence
  kBeside,  ///< on those that the recurrence of a single segment leaves idle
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
  Prepare prepare = Prepare::kNone;
  int prepare_blocks = 0;  ///< of each head and recurrence, beside it
  int prepare_lead = 0;    ///< the chunks by which they may be ahead; at least `prepare_blocks`
};

/// A model of the time, in tenths of a microsecond, fitted to an H100.
class TimeModel {
 public:
  constexpr explicit TimeModel(const Problem& problem) : problem_(problem) {}

  [[nodiscard]] constexpr std::int64_t time(const Plan& plan) const {
    if (plan.prepare == Prepare::kNone) {
      return recurrence_time(plan, chunk_time(plan.wide), chunk_time(plan.wide_summaries));
    }
    const std::int64_t segments = ceil_div(problem_.chunks, plan.segment_chunks);
    const std::int64_t chunk =
        std::max(prepared_chunk_time(plan.wide), segments * step_bytes() / kBandwidth);
    if (plan.prepare == Prepare::kBeside) {
      return 2 * kStart + problem_.chunks * std::max(chunk, kPrepareChunk / plan.prepare_blocks);
    }
    const std::int64_t chunks = problem_.heads * problem_.chunks;
    return kStart +
           std::max(chunks * kPrepareChunk / problem_.multiprocessors,
                    chunks * prepare_bytes() / kBandwidth) +
           recurrence_time(plan, chunk, chunk);
  }

  /// The plan with a prepare pass beside the recurrence, if the blocks of both fit the GPU
  /// together. Two prepare blocks a head keep up with it. Six chunks of lead hide most of the
  /// hand-over's latency, and twelve all of it, but those pay only while L2 holds them.
  [[nodiscard]] constexpr std::optional<Plan> beside_plan(bool wide) const {
    const std::int64_t idle =
        problem_.multiprocessors / recurrences() - blocks(problem_.value_dim, wide);
    if (idle < problem_.heads) {
      return std::nullopt;
    }
    return Plan{.wide_summaries = false,
                .wide = wide,
                .segment_chunks = problem_.chunks,
                .prepare = Prepare::kBeside,
                .prepare_blocks = idle < 2 * problem_.heads ? 1 : 2,
                .prepare_lead = 12 * step_bytes() <= kUsableL2 ? 12 : 6};
  }

  /// Whether a prepare pass that the kernels can do without stays within 1 GiB of workspace.
  [[nodiscard]] constexpr bool has_room_to_prepare() const {
    return recurrences() * problem_.heads * problem_.chunks <= (1 << 30) / kPreparedBytes;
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
  static constexpr std::int64_t kPrepareChunk = 13;
  static constexpr std::int64_t kBandwidth = 265'000;  ///< bytes in that unit of time
  static constexpr std::int64_t kUsableL2 = 30'000'000;

  [[nodiscard]] constexpr std::int64_t recurrence_time(const Plan& plan, std::int64_t chunk,
                                                       std::int64_t summary_chunk) const {
    const std::int64_t chunks = plan.segment_chunks;
    const std::int64_t segments = ceil_div(problem_.chunks, chunks);
    const std::int64_t outputs = recurrences() * blocks(problem_.value_dim, plan.wide);
    const std::int64_t output_time = kStart + chunks * chunk;
    const std::int64_t summary_time = kStart + chunks * summary_chunk * 3 / 4;
    const std::int64_t scan_time = (segments - 2) * (kScanStep * problem_.key_dim / 128);
    if (segments == 1) {
      return waves(outputs) * output_time;
    }
    if (problem_.is_backward) {
      // Each direction runs all segments but one for their summaries, and all but one again.
      const std::int64_t results = (segments - 1) * outputs;
      const std::int64_t summaries = results + (segments - 2) * blocks(problem_.key_dim, false);
      return (waves(summaries) + waves(results)) * output_time + 2 * (kStart + scan_time);
    }
    if (plan.overlapped) {
      return std::max(output_time, summary_time + kStart + (problem_.chunks - chunks) * chunk);
    }
    const std::int64_t summaries =
        blocks(problem_.value_dim, plan.wide_summaries) +
        (segments - 2) * blocks(problem_.key_dim + problem_.value_dim, plan.wide_summaries);
    return waves(summaries) * summary_time + waves(segments * outputs) * output_time + scan_time;
  }

  [[nodiscard]] constexpr std::int64_t recurrences() const { return problem_.is_backward ? 2 : 1; }
  [[nodiscard]] constexpr std::int64_t chunk_time(bool wide) const {
    return wide ? 28 : 12 + problem_.key_dim * 3 / 64;
  }
  [[nodiscard]] constexpr std::int64_t prepared_chunk_time(bool wide) const {
    return wide ? 16 : problem_.is_backward ? 14 : 10;
  }
  /// What a prepare pass moves for a chunk of one head.
  [[nodiscard]] constexpr std::int64_t prepare_bytes() const {
    return std::int64_t{2} * kChunk * problem_.key_elements + kPreparedBytes;
  }
  /// What the recurrences move after it, for a chunk of each head.
  [[nodiscard]] constexpr std::int64_t step_bytes() const {
    const std::int64_t rows = 2 * kChunk + (problem_.is_backward ? problem_.key_dim : 0);
    return recurrences() * problem_.heads * (prepare_bytes() + 2 * rows * problem_.value_dim);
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
  const bool may_prepare = problem.may_prepare && model.has_room_to_prepare();
  const std::int64_t most_segments =
      problem.may_split ? std::min(problem.multiprocessors / problem.heads, problem.chunks) : 1;
  for (std::int64_t segments = 2; segments <= most_segments; ++segments) {
    const std::int64_t chunks = ceil_div(problem.chunks, segments);
    consider(Plan{false, wide, chunks});
    consider(Plan{true, wide, chunks});
    if (may_prepare && !wide && !problem.is_backward) {
      consider(Plan{false, false, chunks, false, Prepare::kAhead});
    }
  }
  if (problem.may_split && problem.may_overlap) {
    consider(model.overlapped_plan(wide));
  }
  if (may_prepare) {
    consider(model.beside_plan(wide));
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
