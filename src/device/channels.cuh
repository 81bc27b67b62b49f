// Token-major tensors for the kernels that take them a token at a time.
#pragma once

#include <cstdint>

#include "common/strided.h"

namespace longwave {

/// A token of one head.
struct TokenIndex {
  int batch;
  int token;
  int head;

  /// Number `index` in the order (B, T, heads).
  __device__ static TokenIndex of(std::int64_t index, int tokens, int heads) {
    const std::int64_t row = index / heads;
    return {static_cast<int>(row / tokens), static_cast<int>(row % tokens),
            static_cast<int>(index % heads)};
  }
};

/// A tensor (B, T, H, D) of any strides.
template <class Void>
struct Channels {
  BasicStrided<Void> rows;
  std::int64_t stride = 0;

  Channels() = default;
  explicit Channels(const BasicTensorView<Void>& view) : rows(view), stride(view.strides[3]) {}

  template <class T>
  __device__ auto* at(const TokenIndex& index, int channel = 0) const {
    return rows.template at<T>(index.batch, index.token, index.head) + channel * stride;
  }
  [[nodiscard]] __device__ std::int64_t token_stride() const { return rows.strides[1]; }
};

}  // namespace longwave
