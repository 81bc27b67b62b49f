#pragma once

#include <algorithm>

#include "common/sequences.h"

namespace longwave {

struct Group {
  int sequence;
  int index;  ///< in its sequence, which may have fewer groups than that
};

/// Sequences cut into groups of tokens. They are numbered without a table, by leaving gaps between
/// packed sequences.
struct Groups {
  Sequences sequences;
  int tokens;  ///< of each but a sequence's last

  /// An empty sequence has one, which can hand its state on.
  [[nodiscard]] constexpr int count(int length) const {
    return std::max(length - 1, 0) / tokens + 1;
  }

  [[nodiscard]] constexpr int numbers() const {
    return sequences.packed() ? sequences.tokens / tokens + sequences.count
                              : sequences.count * count(sequences.tokens);
  }

  [[nodiscard]] constexpr int first_number(int sequence) const {
    return sequences[sequence].first / tokens + sequence;
  }
  /// From the number of one group to that of the next in its sequence.
  [[nodiscard]] constexpr int number_step() const {
    return sequences.packed() ? 1 : sequences.count;
  }

  /// Of the group that holds a token of the sequence's row.
  [[nodiscard]] constexpr int number_of(int sequence, int token) const {
    return first_number(sequence) + (token - sequences[sequence].first) / tokens * number_step();
  }

  constexpr Group operator[](int number) const {
    if (!sequences.packed()) {
      return {number % sequences.count, number / sequences.count};
    }
    int low = 0;
    for (int high = sequences.count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_number(middle) <= number ? low : high) = middle;
    }
    return {low, std::max(number - first_number(low), 0)};
  }
};

}  // namespace longwave
