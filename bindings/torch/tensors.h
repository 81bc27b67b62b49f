#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <optional>
#include <string_view>

#include "longwave/context.h"
#include "longwave/tensor.h"

namespace longwave::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

/// `name` goes into the message if the core has no way to describe the tensor.
TensorView input_view(std::string_view name, const Tensor& tensor);
std::optional<TensorView> input_view(std::string_view name, const std::optional<Tensor>& tensor);
MutableTensorView output_view(std::string_view name, const Tensor& tensor);

/// Uninitialised and dense, whatever the strides of `model`.
Tensor dense_like(const Tensor& model);
Tensor floats_beside(const Tensor& tensor, Sizes sizes);
Tensor workspace_beside(const Tensor& tensor, std::size_t bytes);
CUstream_st* current_stream_of(const Tensor& tensor);

/// Runs an operator on PyTorch's current stream, with a workspace from PyTorch's allocator.
template <class Args>
void run_in_torch(const Args& args, const Tensor& output) {
  const std::size_t bytes = workspace_bytes(args);
  Context context{.workspace_bytes = bytes, .stream = current_stream_of(output)};
  if (bytes == 0) {
    run(args, context);
    return;
  }
  // Freed on return: the allocator hands it out again only to later work on the same stream.
  const Tensor workspace = workspace_beside(output, bytes);
  context.workspace = workspace.mutable_data_ptr();
  run(args, context);
}

}  // namespace longwave::binding
