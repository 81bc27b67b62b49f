#pragma once

#include <cstdint>

#include "longwave/tensor.h"

// The layout that kernels read and write in place, with TMA or 16-byte vectors.
namespace longwave {

inline constexpr std::int64_t kRowAlignment = 16;

template <class Integer>
constexpr Integer round_up(Integer value, Integer step) {
  return (value + step - 1) / step * step;
}

/// Whether the last axis is dense, and the address and the other strides are positive multiples of
/// 16 bytes. The stride of an axis of length 1 does not matter.
inline bool has_aligned_rows(const TensorView& view) {
  const auto bytes = static_cast<std::int64_t>(element_bytes(view.dtype));
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t stride = view.strides[axis];
    const bool fits =
        axis == view.rank - 1 ? stride == 1 : stride > 0 && stride * bytes % kRowAlignment == 0;
    if (!fits && view.shape[axis] != 1) {
      return false;
    }
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % kRowAlignment == 0;
}

/// A row-major layout for `model`'s shape and dtype, each row padded to a multiple of 16 bytes.
struct PaddedLayout {
  explicit PaddedLayout(const TensorView& model)
      : view{.dtype = model.dtype,
             .device = model.device,
             .rank = model.rank,
             .shape = model.shape} {
    const auto element = static_cast<std::int64_t>(element_bytes(model.dtype));
    std::int64_t stride = 1;
    for (int axis = model.rank - 1; axis >= 0; --axis) {
      view.strides[axis] = stride;
      stride = round_up(stride * model.shape[axis], kRowAlignment / element);
    }
    bytes = stride * element;
  }

  /// Without an address.
  MutableTensorView view;
  std::int64_t bytes;
};

}  // namespace longwave
