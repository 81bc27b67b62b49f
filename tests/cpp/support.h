#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "longwave/tensor.h"

namespace longwave {

using Shape = std::initializer_list<std::int64_t>;
using Floats = std::vector<float>;
using Ints = std::vector<std::int32_t>;

inline MutableTensorView view_of(Floats& values, Shape shape) {
  return MutableTensorView::dense(values.data(), DType::kFloat32, kCpu, shape);
}

inline MutableTensorView view_of(Ints& values, Shape shape) {
  return MutableTensorView::dense(values.data(), DType::kInt32, kCpu, shape);
}

/// Room for a result, in which an element that is never written fails every comparison.
inline Floats poisoned(std::size_t count) {
  Floats values(count, NAN);
  return values;
}

inline auto is_near(const Floats& expected, float tolerance = 1e-5F) {
  return testing::Pointwise(testing::FloatNear(tolerance), expected);
}

/// The message of the std::invalid_argument that `call` throws.
template <class Call>
std::string refusal_of(Call call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "accepted";
}

/// The message with which `run` refuses `args` once `spoil` has changed them.
template <class Args, class Spoil>
std::string refusal_after(Args args, Spoil spoil) {
  spoil(args);
  return refusal_of([&] { run(args); });
}

}  // namespace longwave
