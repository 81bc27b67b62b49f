#pragma once

#include <cstdint>
#include <span>

#include "longwave/tensor.h"
#include "runtime/views.h"

// Reading and writing host tensors of any strides. Floating-point dtypes pass through fp32.
namespace longwave {

/// Of a view with no axes left.
float load(const TensorView& element);
std::int32_t load_int32(const TensorView& element);
void store(const MutableTensorView& element, float value);

/// Of a view with one axis left, and as many leading `values` as it is long.
void load_row(const TensorView& row, std::span<float> values);
void store_row(const MutableTensorView& row, std::span<const float> values);

}  // namespace longwave
