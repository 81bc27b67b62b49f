// The rows that the norm runs over.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "longwave/tensor.h"

namespace longwave::norm {

/// Rows are counted in 32 bits.
inline constexpr std::int64_t kMaxRows = 1 << 30;

inline std::int64_t count_rows(const TensorView& view) {
  std::int64_t rows = 1;
  for (int axis = 0; axis < view.rank - 1; ++axis) {
    rows *= view.shape[axis];
  }
  return rows;
}

/// Where the rows of several tensors of one shape begin. Leading axes that are evenly spaced in all
/// of them count as one, so that contiguous tensors need no division.
template <std::size_t Tensors>
class RowOffsets {
 public:
  using Offsets = std::array<std::int64_t, Tensors>;

  explicit RowOffsets(const std::array<TensorView, Tensors>& views) {
    for (int axis = views[0].rank - 2; axis >= 0; --axis) {
      const auto extent = static_cast<unsigned>(views[0].shape[axis]);
      Offsets strides{};
      bool continues = axes_ > 0;
      for (std::size_t i = 0; i < Tensors; ++i) {
        strides[i] = views[i].strides[axis];
        continues = continues && strides[i] == strides_[axes_ - 1][i] * extents_[axes_ - 1];
      }
      if (continues) {
        extents_[axes_ - 1] *= extent;
      } else if (extent != 1) {
        strides_[axes_] = strides;
        extents_[axes_++] = extent;
      }
    }
  }

  /// In elements.
  constexpr Offsets operator[](unsigned row) const {
    Offsets offsets{};
    for (int axis = 0; axis < kMaxRank - 1; ++axis) {
      const bool is_outermost = axis + 1 >= axes_;
      const unsigned outer = is_outermost ? 0 : row / extents_[axis];
      for (std::size_t i = 0; i < Tensors; ++i) {
        offsets[i] += (row - outer * extents_[axis]) * strides_[axis][i];
      }
      if (is_outermost) {
        break;
      }
      row = outer;
    }
    return offsets;
  }

 private:
  int axes_ = 0;
  std::array<unsigned, kMaxRank - 1> extents_{};  ///< the innermost first
  std::array<Offsets, kMaxRank - 1> strides_{};
};

}  // namespace longwave::norm
