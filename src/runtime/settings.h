#pragma once

#include <string_view>

namespace longwave {

struct Settings {
  /// LONGWAVE_CHECK=1: check the contents of gates and index tensors, even if that synchronises.
  bool check_values;
  /// LONGWAVE_BACKEND=portable: run on Hopper the kernels that other GPUs run.
  bool portable;
};

/// From the values of the two variables, empty when unset. Rejects any value it does not know.
Settings parse_settings(std::string_view check, std::string_view backend);

/// From the environment as it was at the first call.
const Settings& settings();

}  // namespace longwave
