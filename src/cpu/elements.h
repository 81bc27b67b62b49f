#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "common/slots.h"
#include "common/views.h"
#include "longwave/tensor.h"

// Reading and writing host tensors of any strides. Floating-point dtypes pass through fp32.
namespace longwave {

/// Of a view with no axes left.
float load(const TensorView& element);
void store(const MutableTensorView& element, float value);

/// The integer that a view with no axes left refers to.
template <std::integral Integer, class Void>
auto& element(const BasicTensorView<Void>& view) {
  using Element = std::conditional_t<std::is_const_v<Void>, const Integer, Integer>;
  return *static_cast<Element*>(view.data);
}

/// Of a view with one axis left, and as many leading `values` as it is long.
void load_row(const TensorView& row, std::span<float> values);
void store_row(const MutableTensorView& row, std::span<const float> values);

inline std::vector<float> vector_of(const TensorView& row) {
  std::vector<float> x(row.shape[0]);
  load_row(row, x);
  return x;
}

/// Zeroes the tokens of a tensor (B, T, H, D) that no sequence writes: those past the end of
/// `cu_seqlens`, and those of sequences without a slot.
void zero_padding(const MutableTensorView& tensor, const Sequences& sequences,
                  const Slots& slots = {});

}  // namespace longwave
