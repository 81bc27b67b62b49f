// Small tensors, such as gates and weights, whose floating dtype is known only at run time.
#pragma once

#include <cstdint>

#include "common/strided.h"
#include "device/numeric.cuh"

namespace longwave {

/// Of up to three axes. Loading is apart from converting, so that several loads can be in flight.
struct FloatTensor {
  Strided values;
  bool is_float;
  bool is_float16;

  explicit FloatTensor(const TensorView& view)
      : values(view),
        is_float(view.dtype == DType::kFloat32),
        is_float16(view.dtype == DType::kFloat16) {}

  [[nodiscard]] __device__ bool exists() const { return values.data != nullptr; }

  [[nodiscard]] __device__ std::uint32_t load(int i, int j = 0, int k = 0) const {
    return load_element(values.index(i, j, k));
  }
  [[nodiscard]] __device__ std::uint32_t load_element(std::int64_t index) const {
    return is_float ? static_cast<const std::uint32_t*>(values.data)[index]
                    : static_cast<const std::uint16_t*>(values.data)[index];
  }

  [[nodiscard]] __device__ float convert(std::uint32_t bits) const {
    return convert(bits, is_float16);
  }
  /// These two take fewer instructions where the kernel knows the only 16-bit type possible.
  [[nodiscard]] __device__ float convert(std::uint32_t bits, bool is_half) const {
    const float narrow = unpack(bits, is_half).x;
    return is_float ? __uint_as_float(bits) : narrow;
  }
  template <class T>
  [[nodiscard]] __device__ float convert(std::uint32_t bits) const {
    return convert(bits, kIsFloat16<T>);
  }

  /// Four adjacent elements that are aligned as one.
  [[nodiscard]] __device__ Words<4> load_quad(std::int64_t index) const {
    if (is_float) {
      return *reinterpret_cast<const Words<4>*>(values.at<float>(0) + index);
    }
    const auto pairs = *reinterpret_cast<const Words<2>*>(values.at<std::uint16_t>(0) + index);
    return {{pairs.words[0], pairs.words[1]}};
  }

  __device__ void convert_quad(const Words<4>& quad, float* to) const {
    const auto convert_from = [&]<class T> {
      constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        to[i] = element_of<T>(quad.words[i / kPerWord], i % kPerWord);
      }
    };
    is_float     ? convert_from.template operator()<float>()
    : is_float16 ? convert_from.template operator()<Float16>()
                 : convert_from.template operator()<BFloat16>();
  }
};

/// The same for results.
struct MutableFloatTensor {
  MutableStrided values;
  bool is_float;
  bool is_float16;

  explicit MutableFloatTensor(const MutableTensorView& view)
      : values(view),
        is_float(view.dtype == DType::kFloat32),
        is_float16(view.dtype == DType::kFloat16) {}

  __device__ void store(int i, int j, int k, float x) const {
    is_float16 ? store<Float16>(i, j, k, x) : store<BFloat16>(i, j, k, x);
  }
  template <class T>
  __device__ void store(int i, int j, int k, float x) const {
    if (is_float) {
      *values.at<float>(i, j, k) = x;
    } else {
      *values.at<T>(i, j, k) = static_cast<T>(x);
    }
  }
};

}  // namespace longwave
