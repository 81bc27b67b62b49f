#pragma once

#include <cstdint>
#include <string_view>

#include "common/views.h"
#include "runtime/checks.h"

namespace longwave {

inline constexpr std::int64_t kHeadDimStep = 8;
inline constexpr std::int64_t kMaxHeadDim = 256;

/// Checks that attention takes the head size and the dtype of a tensor (..., D) on its device.
inline void check_heads(std::string_view name, const TensorView& view) {
  Argument(name, view).has_width("D", kHeadDimStep, kMaxHeadDim).is_floating();
  if (const std::int64_t head_dim = shape_of(view).back(); !is_multiple(head_dim, kHeadDimStep)) {
    reject(name, concat("D to be a multiple of ", kHeadDimStep), head_dim);
  }
  if (view.device != kCpu && view.dtype == DType::kFloat32) {
    reject(name, "dtype bfloat16 or float16 on a GPU", "float32");
  }
}

}  // namespace longwave
