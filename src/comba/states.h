// fp32 states in device memory.
#pragma once

#include <cstdint>
#include <optional>

#include "longwave/tensor.h"

namespace longwave::comba {

/// One (K, V) matrix; `data` is null where there is none.
struct StateMatrix {
  float* data = nullptr;
  std::int64_t key_stride = 0;
  std::int64_t column_stride = 0;

  constexpr float& operator()(int key, int column) const {
    return data[key * key_stride + column * column_stride];
  }
};

/// Matrices by (sequence or split, head).
struct States {
  StateMatrix first;
  std::int64_t strides[2] = {};

  static States of(const std::optional<TensorView>& view) {
    if (!view) {
      return {};
    }
    const auto& s = view->strides;
    return {{static_cast<float*>(const_cast<void*>(view->data)), s[2], s[3]}, {s[0], s[1]}};
  }

  constexpr StateMatrix operator()(int index, int head) const {
    if (first.data == nullptr) {
      return {};
    }
    return {first.data + index * strides[0] + head * strides[1], first.key_stride,
            first.column_stride};
  }
};

}  // namespace longwave::comba
