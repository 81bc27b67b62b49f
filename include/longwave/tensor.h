#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace longwave {

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kBool, kUInt8 };

constexpr std::size_t element_bytes(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return 1;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      break;
  }
  return 8;
}

/// The `device` of a tensor in host memory. Any other value is the index of a CUDA device.
inline constexpr int kCpu = -1;
inline constexpr int kMaxRank = 5;

/// A strided array that the caller owns. Strides count elements.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  int device = kCpu;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A view of a row-major array without gaps.
  static BasicTensorView dense(Void* data, DType dtype, int device,
                               std::initializer_list<std::int64_t> shape) {
    if (shape.size() > kMaxRank) {
      throw std::invalid_argument("shape: a tensor has at most 5 axes");
    }
    BasicTensorView view{.data = data, .dtype = dtype, .device = device};
    for (const std::int64_t extent : shape) {
      view.shape[view.rank++] = extent;
    }
    std::int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      view.strides[axis] = stride;
      stride *= view.shape[axis];
    }
    return view;
  }

  /// What may be written may be read.
  template <std::same_as<const void> ConstVoid>
  operator BasicTensorView<ConstVoid>() const {
    return {data, dtype, device, rank, shape, strides};
  }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace longwave
