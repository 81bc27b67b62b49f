#pragma once

#include <cstdint>

namespace longwave {

/// The instructions that a kernel is built from. A kernel that is written against
/// device/products.cuh is compiled once for each.
enum class Backend : std::uint8_t { kPortable, kSm90 };

/// Calls `function.operator()<backend>()`.
template <class Function>
void with_backend(Backend backend, Function function) {
  if (backend == Backend::kSm90) {
    function.template operator()<Backend::kSm90>();
  } else {
    function.template operator()<Backend::kPortable>();
  }
}

}  // namespace longwave
