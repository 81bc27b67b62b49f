#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "longwave/context.h"
#include "longwave/tensor.h"

namespace longwave::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

/// These throw std::invalid_argument, with `name`, for None, or a dtype or rank that a view cannot
/// hold. Take an argument's view before any other use of it.
TensorView input_view(std::string_view name, const Tensor& tensor);
std::optional<TensorView> input_view(std::string_view name, const std::optional<Tensor>& tensor);
MutableTensorView output_view(std::string_view name, const Tensor& tensor);

/// Uninitialised and contiguous, whatever the strides of `tensor`.
Tensor new_like(const Tensor& tensor);
/// The same, if `tensor` is given; `view` receives its view.
Tensor new_result(const Tensor& tensor, MutableTensorView& view);
OptionalTensor new_result(const OptionalTensor& tensor, std::optional<MutableTensorView>& view);
/// Uninitialised, fp32, and on the device of `tensor`.
Tensor new_float32(const Tensor& tensor, Sizes sizes);
Tensor new_float32(const Tensor& tensor, Sizes sizes, Sizes strides);
CUstream_st* current_stream_of(const Tensor& tensor);

/// Takes workspaces from PyTorch's caching allocator, on the device of `tensor`.
///
/// They are freed with this object, while the kernels may still run. That is safe: the caching
/// allocator reuses a block only for later work on the same stream.
class TorchAllocator final : public WorkspaceAllocator {
 public:
  explicit TorchAllocator(const Tensor& tensor) : tensor_(tensor) {}
  void* allocate(std::size_t bytes) override;

 private:
  const Tensor& tensor_;
  std::vector<Tensor> workspaces_;
};

/// Runs an operator on the device of `output` and PyTorch's current stream.
template <class Args>
void run_in_torch(const Args& args, const Tensor& output) {
  TorchAllocator allocator(output);
  run(args, Context{.stream = current_stream_of(output), .allocator = &allocator});
}

}  // namespace longwave::binding
