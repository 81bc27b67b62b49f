// States in device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "longwave/tensor.h"

namespace longwave::comba {

/// One (K, V) matrix; `data` is null where there is none.
struct StateMatrix {
  void* data = nullptr;
  std::int64_t key_stride = 0;
  std::int64_t column_stride = 0;
  DType dtype = DType::kFloat32;
  bool has_key_quads = false;  ///< keys 4 i to 4 i + 3 are one aligned vector

  template <class Element>
  [[nodiscard]] constexpr Element* at(int key, int column) const {
    return static_cast<Element*>(data) + key * key_stride + column * column_stride;
  }
  /// Of an fp32 matrix.
  constexpr float& operator()(int key, int column) const { return *at<float>(key, column); }
};

/// Matrices by (slot or split, head).
struct States {
  StateMatrix first;
  std::int64_t byte_strides[2] = {};
  unsigned dense_bytes = 0;  ///< of a matrix, if each is one run of aligned 16-byte vectors

  /// Of a tensor (N, HV, K, V).
  static States of(const std::optional<TensorView>& view) {
    if (!view) {
      return {};
    }
    const auto& s = view->strides;
    const auto bytes = static_cast<std::int64_t>(element_bytes(view->dtype));
    const bool has_key_quads = s[2] == 1 && (view->shape[2] | s[0] | s[1] | s[3]) % 4 == 0 &&
                               reinterpret_cast<std::uintptr_t>(view->data) % (4 * bytes) == 0;
    const std::int64_t size = view->shape[2] * view->shape[3] * bytes;
    const bool is_dense =
        (s[2] == 1 && s[3] == view->shape[2]) || (s[3] == 1 && s[2] == view->shape[3]);
    const bool is_aligned =
        (reinterpret_cast<std::intptr_t>(view->data) | size | s[0] * bytes | s[1] * bytes) % 16 ==
        0;
    return {{const_cast<void*>(view->data), s[2], s[3], view->dtype, has_key_quads},
            {s[0] * bytes, s[1] * bytes},
            is_dense && is_aligned ? static_cast<unsigned>(size) : 0};
  }

  /// None for a negative index.
  constexpr StateMatrix operator()(int index, int head) const {
    StateMatrix matrix = first;
    matrix.data = first.data == nullptr || index < 0
                      ? nullptr
                      : static_cast<std::byte*>(first.data) + index * byte_strides[0] +
                            head * byte_strides[1];
    return matrix;
  }
};

}  // namespace longwave::comba
