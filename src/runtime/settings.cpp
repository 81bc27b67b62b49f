#include "runtime/settings.h"

#include <cstdlib>

#include "runtime/checks.h"

namespace longwave {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

Settings parse_settings(std::string_view check, std::string_view backend) {
  if (!check.empty() && check != "0" && check != "1") {
    reject("LONGWAVE_CHECK", "0, 1 or nothing", check);
  }
  if (!backend.empty() && backend != "portable") {
    reject("LONGWAVE_BACKEND", "portable or nothing", backend);
  }
  return {.check_values = check == "1", .portable = backend == "portable"};
}

const Settings& settings() {
  static const Settings once =
      parse_settings(environment("LONGWAVE_CHECK"), environment("LONGWAVE_BACKEND"));
  return once;
}

}  // namespace longwave
