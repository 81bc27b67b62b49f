#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "longwave/context.h"
#include "longwave/tensor.h"

namespace longwave {

/// A tensor's contents where the CPU can read them: in place if they are there already, otherwise
/// copied once the stream's earlier work has finished. The tensor's device must be current.
class HostCopy {
 public:
  HostCopy(const TensorView& view, const Context& context);
  HostCopy(const std::optional<TensorView>& view, const Context& context)
      : HostCopy(view.value_or(TensorView{}), context) {}
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;

  [[nodiscard]] const TensorView& view() const { return view_; }
  /// None for a tensor that was absent.
  [[nodiscard]] std::optional<TensorView> optional_view() const {
    return view_.rank > 0 ? std::optional(view_) : std::nullopt;
  }

 private:
  TensorView view_;
  std::vector<std::byte> bytes_;
};

}  // namespace longwave
