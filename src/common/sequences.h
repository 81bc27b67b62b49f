#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "longwave/tensor.h"

namespace longwave {

/// Tokens and sequences are counted in 32 bits.
inline constexpr int kMaxTokens = 1 << 30;

/// A vector of int32 or int64.
struct Indices {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool wide = false;

  Indices() = default;
  explicit Indices(const std::optional<TensorView>& view) {
    if (view) {
      data = view->data;
      stride = view->strides[0];
      wide = view->dtype == DType::kInt64;
    }
  }

  constexpr std::int64_t operator[](std::int64_t i) const {
    return wide ? static_cast<const std::int64_t*>(data)[i * stride]
                : static_cast<const std::int32_t*>(data)[i * stride];
  }
};

/// Where a sequence lies in a tensor (B, T, ...).
struct Span {
  int batch;
  int first;
  int length;
};

/// The sequences of a call: the rows of the batch, or the varlen batch that `cu_seqlens` packs
/// into its one row.
struct Sequences {
  Indices bounds;
  int count = 0;
  int tokens = 0;  ///< T

  Sequences() = default;
  Sequences(const TensorView& token_major, const std::optional<TensorView>& cu_seqlens)
      : bounds(cu_seqlens),
        count(static_cast<int>(cu_seqlens ? cu_seqlens->shape[0] - 1 : token_major.shape[0])),
        tokens(static_cast<int>(token_major.shape[1])) {}

  [[nodiscard]] constexpr bool packed() const { return bounds.data != nullptr; }

  /// Inside the tensor, whatever `cu_seqlens` holds.
  constexpr Span operator[](int sequence) const {
    if (!packed()) {
      return {sequence, 0, tokens};
    }
    const auto first = std::clamp<std::int64_t>(bounds[sequence], 0, tokens);
    const auto end = std::clamp<std::int64_t>(bounds[sequence + 1], first, tokens);
    return {0, static_cast<int>(first), static_cast<int>(end - first)};
  }

  /// The tokens of a varlen batch after its last sequence.
  [[nodiscard]] constexpr Span tail() const {
    const auto first = static_cast<int>(std::clamp<std::int64_t>(bounds[count], 0, tokens));
    return {0, first, tokens - first};
  }

  /// The last sequence of row `batch` that starts at or before `token`.
  [[nodiscard]] constexpr int find(int batch, int token) const {
    if (!packed()) {
      return batch;
    }
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (bounds[middle] <= token ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace longwave
