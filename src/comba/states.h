// fp32 states in device memory: the caller's, and those at the splits of comba/chunk/segments.h.
#pragma once

#include <cstdint>
#include <optional>

#include "comba/chunk/segments.h"
#include "longwave/tensor.h"

namespace longwave {
class GpuCall;
}

namespace longwave::comba {

/// One (K, V) matrix; `data` is null where there is none.
struct StateMatrix {
  float* data = nullptr;
  std::int64_t key_stride = 0;
  std::int64_t column_stride = 0;

  constexpr float& operator()(int key, int column) const {
    return data[key * key_stride + column * column_stride];
  }
};

/// Matrices by (sequence or split, head).
struct States {
  StateMatrix first;
  std::int64_t strides[2] = {};

  static States of(const std::optional<TensorView>& view) {
    if (!view) {
      return {};
    }
    const auto& s = view->strides;
    return {{static_cast<float*>(const_cast<void*>(view->data)), s[2], s[3]}, {s[0], s[1]}};
  }

  constexpr StateMatrix operator()(int index, int head) const {
    if (first.data == nullptr) {
      return {};
    }
    return {first.data + index * strides[0] + head * strides[1], first.key_stride,
            first.column_stride};
  }
};

/// Where the states of a call's segments come from.
struct SegmentStates {
  Segments segments;
  States initial;
  /// Z of the segment before each split, and after the scan the state there. Column j of M is
  /// stored as column j - `transition_columns`.
  States at_splits;
  int transition_columns;
  int heads;
  int key_dim;
  int value_dim;

  [[nodiscard]] constexpr StateMatrix start_of(const Segment& segment, int head) const {
    return segment.from_split < 0 ? initial(segment.sequence, head)
                                  : at_splits(segment.from_split, head);
  }
};

/// Turns each split's Z into M S + Z, where S is the state at the split before, if that is in the
/// sequence.
void launch_scan(const SegmentStates& states, GpuCall& call);

}  // namespace longwave::comba
