// Sequences cut in time, so that few heads can fill a GPU.
//
// Each row of the batch has a cut every `spacing` tokens. A cut counts only inside a sequence that
// is longer than that. The recurrence is affine in the state, so a segment acts as S -> M S + Z:
// one pass finds M and Z of the segment before each cut, a scan chains them into the state at each
// cut, and then all segments run side by side. A sequence's first segment knows its S, and goes
// straight to the state at its cut.
#pragma once

#include <algorithm>

#include "comba/plan.h"
#include "common/sequences.h"

namespace longwave::comba {

struct Segment {
  int sequence = -1;  ///< negative for a cut that does not count
  Span span{};
  int from_cut = -1;  ///< negative at the sequence's start
  bool ends_sequence = false;
};

struct Segments {
  Sequences sequences;
  int spacing;
  int cuts_per_row;

  [[nodiscard]] constexpr int cuts() const { return cuts_per_row * rows(); }
  [[nodiscard]] constexpr int count() const { return cuts() + sequences.count; }

  /// The segments after each cut, which are the longest, and then each sequence's first.
  constexpr Segment operator[](int index) const {
    if (index >= cuts()) {
      const int sequence = index - cuts();
      return starting_at(sequence, sequences[sequence].first);
    }
    const int sequence = sequence_across(index);
    return sequence < 0 ? Segment{} : starting_at(sequence, position(index));
  }

  [[nodiscard]] constexpr Segment before(int cut) const {
    const int sequence = sequence_across(cut);
    if (sequence < 0) {
      return {};
    }
    return starting_at(sequence, std::max(sequences[sequence].first, position(cut) - spacing));
  }

  /// Numbers all segments' chunks without looking at other segments, by leaving gaps.
  [[nodiscard]] constexpr std::int64_t first_chunk(const Segment& segment) const {
    const Span& span = segment.span;
    return span.batch * chunks_per_row() + span.first / kChunk + span.first / spacing +
           segment.sequence;
  }
  [[nodiscard]] constexpr std::int64_t most_chunks() const {
    return rows() * chunks_per_row() + sequences.count;
  }

 private:
  [[nodiscard]] constexpr int rows() const { return sequences.packed() ? 1 : sequences.count; }
  [[nodiscard]] constexpr std::int64_t chunks_per_row() const {
    return sequences.tokens / kChunk + cuts_per_row + 1;
  }
  [[nodiscard]] constexpr int position(int cut) const { return (cut % cuts_per_row + 1) * spacing; }

  [[nodiscard]] constexpr int sequence_across(int cut) const {
    const int token = position(cut);
    const int sequence = sequences.find(cut / cuts_per_row, token);
    const Span whole = sequences[sequence];
    const bool inside = whole.first < token && token < whole.first + whole.length;
    return inside && whole.length > spacing ? sequence : -1;
  }

  [[nodiscard]] constexpr Segment starting_at(int sequence, int token) const {
    const Span whole = sequences[sequence];
    const int left = whole.first + whole.length - token;
    const int length = whole.length > spacing ? std::min(left, spacing - token % spacing) : left;
    return {
        .sequence = sequence,
        .span = {whole.batch, token, length},
        .from_cut = token == whole.first ? -1 : whole.batch * cuts_per_row + token / spacing - 1,
        .ends_sequence = length == left};
  }
};

}  // namespace longwave::comba
