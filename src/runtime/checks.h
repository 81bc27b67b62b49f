#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "longwave/tensor.h"

namespace longwave {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws std::invalid_argument, in the one form that every refusal has.
template <class Got>
[[noreturn]] void reject(std::string_view name, std::string_view expected, const Got& got) {
  throw std::invalid_argument(concat(name, ": expected ", expected, ", got ", got));
}

/// Zero is the only multiple of zero.
constexpr bool is_multiple(std::int64_t value, std::int64_t of) {
  return of == 0 ? value == 0 : value % of == 0;
}

/// An extent that `Argument::has_shape` leaves free.
inline constexpr std::int64_t kAny = -1;

/// A tensor and the name it has in messages. Each check rejects it or returns it, so checks chain.
class Argument {
 public:
  /// Checks that `view` describes memory at all.
  Argument(std::string_view name, const TensorView& view);
  /// A tensor that is written may not overlap itself either.
  Argument(std::string_view name, const MutableTensorView& view);

  /// `axes` names the extents, as in "(B, T, H, K)".
  const Argument& has_shape(std::string_view axes,
                            std::initializer_list<std::int64_t> extents) const;
  const Argument& has_shape_of(const Argument& other) const;
  /// The last axis, called `axis`, has from `least` to `most` elements.
  const Argument& has_width(std::string_view axis, std::int64_t least, std::int64_t most) const;
  const Argument& is_floating() const;
  const Argument& is_integer() const;
  const Argument& has_dtype(DType dtype) const;
  const Argument& has_dtype_of(const Argument& other) const;
  const Argument& is_float32_or_has_dtype_of(const Argument& other) const;
  const Argument& is_on_device_of(const Argument& other) const;
  /// Has its shape, dtype and device.
  const Argument& is_like(const Argument& other) const;

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] std::int64_t extent(int axis) const { return view_.shape[axis]; }

 private:
  std::string_view name_;
  TensorView view_;
};

/// A gradient is given if and only if what it belongs to is, and is like it.
void check_gradient_of(std::string_view name, const std::optional<TensorView>& input,
                       std::string_view gradient_name,
                       const std::optional<MutableTensorView>& gradient);

}  // namespace longwave
