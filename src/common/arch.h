// Architecture tags. A kernel that serves both families is a template on its tag, and passes it to
// the functions of device/sm80/ and device/sm90/, which overload on it.
#pragma once

#include <cstddef>
#include <type_traits>

namespace longwave {

/// mma.sync and cp.async: every GPU from the A100 on.
struct Sm80 {
  /// The most shared memory that a block has on every such GPU.
  static constexpr std::size_t kSharedLimit = std::size_t{99} << 10;
};

/// wgmma and TMA: Hopper.
struct Sm90 {
  static constexpr std::size_t kSharedLimit = std::size_t{227} << 10;
};

template <class Arch>
inline constexpr bool kIsSm90 = std::is_same_v<Arch, Sm90>;

/// Calls `function.operator()<Arch>()`.
template <class Function>
void with_arch(bool use_sm90, Function function) {
  if (use_sm90) {
    function.template operator()<Sm90>();
  } else {
    function.template operator()<Sm80>();
  }
}

}  // namespace longwave
