#pragma once

#include <cstddef>
#include <cstdint>

namespace longwave {

/// The instructions that a kernel is built from. A kernel that is written against
/// device/products.cuh is compiled once for each.
enum class Backend : std::uint8_t { kPortable, kSm90 };

/// The most shared memory that a block has on every GPU of the back end.
constexpr std::size_t shared_limit(Backend backend) {
  return std::size_t{1024} * (backend == Backend::kSm90 ? 227 : 99);
}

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
