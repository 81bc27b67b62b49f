// How Comba's heads are spread over blocks.
#pragma once

#include <cstdint>

#include "device/strided.h"

namespace longwave::comba {

/// The value columns that one block takes, 64 or 128. Wide blocks read the keys and invert a chunk
/// once for twice the columns; narrow ones finish a chunk sooner, and fill a GPU with fewer heads.
constexpr int columns_per_block(std::int64_t heads, std::int64_t value_dim, int multiprocessors) {
  const auto waves = [&](int columns) {
    return device::ceil_div(heads * device::ceil_div(value_dim, columns), multiprocessors);
  };
  // A wide block takes about 5 / 3 as long as a narrow one.
  return 3 * waves(64) <= 5 * waves(128) ? 64 : 128;
}

}  // namespace longwave::comba
