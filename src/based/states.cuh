// Access to states in their public layout.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "longwave/tensor.h"

namespace longwave::based::passes {

/// States or their gradients, if there are any.
struct States {
  float* data = nullptr;
  std::int64_t strides[4] = {};

  States() = default;
  explicit States(const std::optional<TensorView>& view) {
    if (view) {
      data = static_cast<float*>(const_cast<void*>(view->data));
      std::copy_n(view->strides.begin(), 4, strides);
    }
  }

  [[nodiscard]] __device__ float* at(std::int64_t slot, int head, int row, int column) const {
    return data + slot * strides[0] + head * strides[1] + row * strides[2] + column * strides[3];
  }
};

/// The product x_a x_b that a row sums. Past the last row, a is K + 1.
struct Product {
  int a = 0;
  int b = 0;

  Product() = default;
  __device__ Product(int row, int key_dim) {
    while (a <= key_dim && row > key_dim - a) {
      row -= key_dim + 1 - a++;
    }
    b = a + row;
  }

  /// Whether a query's feature is half of it.
  [[nodiscard]] __device__ bool halved() const { return a == b && a > 0; }
};

}  // namespace longwave::based::passes
