#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "common/sequences.h"
#include "common/views.h"

namespace longwave::comba {

/// The rows (end, slot) of a prefill: the state after token `end - 1` is stored in `slot`. They are
/// sorted by `end`, and rows of padding, whose slot is -1, come last.
struct Checkpoints {
  static constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();

  Indices ends;
  Indices slots;
  int count = 0;

  Checkpoints() = default;
  explicit Checkpoints(const std::optional<TensorView>& rows) {
    if (rows && !is_empty(*rows)) {
      ends = slots = Indices(rows);
      slots.data = address(*rows, rows->strides[1]);
      count = static_cast<int>(rows->shape[0]);
    }
  }

  [[nodiscard]] constexpr std::int64_t end(int row) const {
    return row < count && slots[row] >= 0 ? ends[row] : kNever;
  }

  /// The first row whose end is past `token`.
  [[nodiscard]] constexpr int first_after(int token) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (end(middle) <= token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace longwave::comba
