// The tensors of gates, as every kernel reads and writes them.
#pragma once

#include <cstdint>

#include "common/strided.h"
#include "device/numeric.cuh"

namespace longwave::comba {

/// A tensor (B, T, HV) of fp32 or of the kernel's 16-bit type. Loading is apart from converting, so
/// that several loads can be in flight.
struct GateTensor {
  Strided values;
  bool is_float;

  explicit GateTensor(const TensorView& view)
      : values(view), is_float(view.dtype == DType::kFloat32) {}

  [[nodiscard]] __device__ std::uint32_t load(int batch, int token, int head) const {
    const std::int64_t index = values.index(batch, token, head);
    return is_float ? __ldg(static_cast<const std::uint32_t*>(values.data) + index)
                    : __ldg(static_cast<const std::uint16_t*>(values.data) + index);
  }

  template <class T>
  [[nodiscard]] __device__ float convert(std::uint32_t bits) const {
    const float narrow = unpack<T>(bits).x;
    return is_float ? __uint_as_float(bits) : narrow;
  }
};

/// The same for results.
struct MutableGateTensor {
  MutableStrided values;
  bool is_float;

  explicit MutableGateTensor(const MutableTensorView& view)
      : values(view), is_float(view.dtype == DType::kFloat32) {}

  template <class T>
  __device__ void store(int batch, int token, int head, float x) const {
    if (is_float) {
      *values.at<float>(batch, token, head) = x;
    } else {
      *values.at<T>(batch, token, head) = static_cast<T>(x);
    }
  }
};

}  // namespace longwave::comba
