#pragma once

#include <cstdint>

#include "longwave/tensor.h"

namespace longwave {

/// What a kernel needs of a tensor: its address and the strides of its first three axes.
template <class Void>
struct BasicStrided {
  Void* data = nullptr;
  std::int64_t strides[3] = {};

  BasicStrided() = default;
  /// An axis of length 1 may have any stride, even an unaligned one; here it gets 0.
  explicit BasicStrided(const BasicTensorView<Void>& view) : data(view.data) {
    for (int axis = 0; axis < 3; ++axis) {
      strides[axis] = view.shape[axis] > 1 ? view.strides[axis] : 0;
    }
  }

  [[nodiscard]] constexpr std::int64_t index(std::int64_t i, std::int64_t j, std::int64_t k) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }

  template <class T>
  [[nodiscard]] constexpr auto* at(std::int64_t i, std::int64_t j = 0, std::int64_t k = 0) const {
    using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
    return static_cast<Element*>(data) + index(i, j, k);
  }
};

using Strided = BasicStrided<const void>;
using MutableStrided = BasicStrided<void>;

template <class Integer>
constexpr Integer ceil_div(Integer count, std::type_identity_t<Integer> size) {
  return (count + size - 1) / size;
}

}  // namespace longwave
