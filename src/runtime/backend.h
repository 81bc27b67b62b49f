#pragma once

#include <cstdint>

namespace longwave {

/// The instructions that a kernel is built from. A kernel that is written against
/// device/products.cuh is compiled once for each.
enum class Backend : std::uint8_t { kPortable, kSm90 };

}  // namespace longwave
