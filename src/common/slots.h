#pragma once

#include <cstdint>
#include <optional>

#include "common/sequences.h"
#include "common/strided.h"
#include "longwave/tensor.h"

namespace longwave {

/// Which slot of a pool of states belongs to each sequence: by default, that of its own number.
struct Slots {
  Indices indices;
  Strided has_state;  ///< of bool; may be null
  std::int64_t count = 0;

  Slots() = default;
  Slots(const std::optional<TensorView>& state_indices, const std::optional<TensorView>& flags,
        std::int64_t pool_slots)
      : indices(state_indices), has_state(flags.value_or(TensorView{})), count(pool_slots) {}

  /// An index outside the pool counts as -1, which is padding.
  [[nodiscard]] constexpr int checked(std::int64_t index) const {
    return index >= 0 && index < count ? static_cast<int>(index) : -1;
  }

  constexpr int operator[](int sequence) const {
    return indices.data == nullptr ? sequence : checked(indices[sequence]);
  }

  /// False if the sequence starts from zero, whatever its slot holds.
  [[nodiscard]] constexpr bool is_read(int sequence) const {
    return has_state.data == nullptr || *has_state.at<std::uint8_t>(sequence) != 0;
  }
};

}  // namespace longwave
