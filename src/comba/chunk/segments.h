// Sequences split in time into segments, so that few heads can fill a GPU.
//
// Each row of the batch has a split point every `segment_tokens` tokens, which is active only
// inside a sequence longer than that. The recurrence is affine in the state, so a segment acts as
// S -> M S + Z. A summary pass finds M and Z of the segment before each split, a scan chains them
// into the state at each split, and then all segments run in parallel. A sequence's first segment
// knows its S, so its summary is the state at its split.
#pragma once

#include <algorithm>

#include "comba/plan.h"
#include "comba/states.h"
#include "common/sequences.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba {

struct Segment {
  int sequence = -1;  ///< negative for an inactive split
  Span span{};
  int from_split = -1;  ///< negative at the sequence's start
  bool ends_sequence = false;
};

struct Segments {
  Sequences sequences;
  int segment_tokens;
  int splits_per_row;

  [[nodiscard]] constexpr int splits() const { return splits_per_row * rows(); }
  [[nodiscard]] constexpr int count() const { return splits() + sequences.count; }

  /// The segments after each split, which are the longest, and then each sequence's first.
  constexpr Segment operator[](int index) const {
    if (index >= splits()) {
      const int sequence = index - splits();
      return starting_at(sequence, sequences[sequence].first);
    }
    const int sequence = sequence_across(index);
    return sequence < 0 ? Segment{} : starting_at(sequence, position(index));
  }

  [[nodiscard]] constexpr Segment before(int split) const {
    const int sequence = sequence_across(split);
    if (sequence < 0) {
      return {};
    }
    return starting_at(sequence,
                       std::max(sequences[sequence].first, position(split) - segment_tokens));
  }

  /// Numbers all segments' chunks without looking at other segments, by leaving gaps.
  [[nodiscard]] constexpr std::int64_t first_chunk(const Segment& segment) const {
    const Span& span = segment.span;
    return span.batch * chunks_per_row() + span.first / kChunk + span.first / segment_tokens +
           segment.sequence;
  }
  [[nodiscard]] constexpr std::int64_t most_chunks() const {
    return rows() * chunks_per_row() + sequences.count;
  }

 private:
  [[nodiscard]] constexpr int rows() const { return sequences.packed() ? 1 : sequences.count; }
  [[nodiscard]] constexpr std::int64_t chunks_per_row() const {
    return sequences.tokens / kChunk + splits_per_row + 1;
  }
  [[nodiscard]] constexpr int position(int split) const {
    return (split % splits_per_row + 1) * segment_tokens;
  }

  [[nodiscard]] constexpr int sequence_across(int split) const {
    const int token = position(split);
    const int sequence = sequences.find(split / splits_per_row, token);
    const Span whole = sequences[sequence];
    const bool inside = whole.first < token && token < whole.first + whole.length;
    return inside && whole.length > segment_tokens ? sequence : -1;
  }

  [[nodiscard]] constexpr Segment starting_at(int sequence, int token) const {
    const Span whole = sequences[sequence];
    const int left = whole.first + whole.length - token;
    const int length = whole.length > segment_tokens
                           ? std::min(left, segment_tokens - token % segment_tokens)
                           : left;
    return {.sequence = sequence,
            .span = {whole.batch, token, length},
            .from_split = token == whole.first
                              ? -1
                              : whole.batch * splits_per_row + token / segment_tokens - 1,
            .ends_sequence = length == left};
  }
};

/// The state that each segment starts from.
struct SegmentStates {
  Segments segments;
  States initial;
  /// Z of the segment before each split, and after the scan the state there. Column j of M is
  /// stored as column j - `transition_columns`.
  States at_splits;
  int transition_columns = 0;
  int heads;
  int key_dim;
  int value_dim;

  SegmentStates(const Segments& all, const TensorView& k, const TensorView& v, const States& first)
      : segments(all),
        initial(first),
        heads(static_cast<int>(v.shape[2])),
        key_dim(static_cast<int>(k.shape[3])),
        value_dim(static_cast<int>(v.shape[3])) {}

  [[nodiscard]] std::int64_t summary_floats() const {
    return matrix_floats() * segments.splits() * heads;
  }
  void place_summaries(float* workspace) {
    at_splits = {{workspace + transition_columns * key_dim, 1, key_dim},
                 {heads * matrix_floats(), matrix_floats()}};
  }

  [[nodiscard]] constexpr StateMatrix start_of(const Segment& segment, int head) const {
    return segment.from_split < 0 ? initial(segment.sequence, head)
                                  : at_splits(segment.from_split, head);
  }

 private:
  [[nodiscard]] std::int64_t matrix_floats() const {
    return std::int64_t{transition_columns + value_dim} * key_dim;
  }
};

/// Turns each split's Z into M S + Z, where S is the state at the split before, if that is in the
/// sequence.
void launch_scan(const SegmentStates& states, GpuCall& call);

}  // namespace longwave::comba
