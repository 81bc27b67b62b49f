#include "tensors.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "allocation.h"

// Weak, because CPU builds of PyTorch lack it. They have no GPU tensors either.
extern "C" [[gnu::weak, gnu::visibility("default")]] AOTITorchError
aoti_torch_get_current_cuda_stream(std::int32_t device_index, void** ret_stream);

namespace longwave::binding {
namespace {

using torch::headeronly::ScalarType;

/// The raw code, because `scalar_type()` throws for dtypes newer than the ABI we target.
std::int32_t dtype_code(const Tensor& tensor) {
  std::int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

Tensor new_empty(const Tensor& tensor, Sizes sizes, std::int32_t dtype, Sizes strides = {}) {
  return Tensor(allocate_tensor(tensor.get(), {sizes.data(), sizes.size()},
                                {strides.data(), strides.size()}, dtype));
}

/// None, given for a tensor, arrives as an undefined one.
void require_defined(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined()) {
    throw std::invalid_argument(std::string(name) + ": expected a tensor, got None");
  }
}

DType dtype_of(std::string_view name, const Tensor& tensor) {
  const std::int32_t code = dtype_code(tensor);
  static const std::array<std::pair<std::int32_t, DType>, 7> known{{
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16},
      {aoti_torch_dtype_float16(), DType::kFloat16},
      {aoti_torch_dtype_float32(), DType::kFloat32},
      {aoti_torch_dtype_int32(), DType::kInt32},
      {aoti_torch_dtype_int64(), DType::kInt64},
      {aoti_torch_dtype_bool(), DType::kBool},
      {aoti_torch_dtype_uint8(), DType::kUInt8},
  }};
  for (const auto& [known_code, dtype] : known) {
    if (code == known_code) {
      return dtype;
    }
  }
  throw std::invalid_argument(
      std::string(name) +
      ": expected dtype bfloat16, float16 or float32 (int32 for indices), got " +
      toString(static_cast<ScalarType>(code)));
}

template <class Void>
BasicTensorView<Void> describe(std::string_view name, const Tensor& tensor, Void* data) {
  const std::int64_t rank = tensor.dim();
  if (rank > kMaxRank) {
    throw std::invalid_argument(std::string(name) + ": expected at most " +
                                std::to_string(kMaxRank) + " axes, got " + std::to_string(rank));
  }
  BasicTensorView<Void> view{.data = data,
                             .dtype = dtype_of(name, tensor),
                             .device = tensor.is_cuda() ? tensor.get_device_index() : kCpu,
                             .rank = static_cast<int>(rank)};
  std::ranges::copy(tensor.sizes(), view.shape.begin());
  std::ranges::copy(tensor.strides(), view.strides.begin());
  return view;
}

}  // namespace

TensorView input_view(std::string_view name, const Tensor& tensor) {
  require_defined(name, tensor);
  return describe(name, tensor, tensor.const_data_ptr());
}

std::optional<TensorView> input_view(std::string_view name, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(input_view(name, *tensor)) : std::nullopt;
}

MutableTensorView output_view(std::string_view name, const Tensor& tensor) {
  require_defined(name, tensor);
  return describe(name, tensor, tensor.mutable_data_ptr());
}

Tensor new_like(const Tensor& tensor) {
  return new_empty(tensor, tensor.sizes(), dtype_code(tensor));
}

Tensor new_result(const Tensor& tensor, MutableTensorView& view) {
  Tensor result = new_like(tensor);
  view = output_view("result", result);
  return result;
}

OptionalTensor new_result(const OptionalTensor& tensor, std::optional<MutableTensorView>& view) {
  return tensor ? OptionalTensor(new_result(*tensor, view.emplace())) : std::nullopt;
}

Tensor new_float32(const Tensor& tensor, Sizes sizes) {
  return new_empty(tensor, sizes, aoti_torch_dtype_float32());
}

Tensor new_float32(const Tensor& tensor, Sizes sizes, Sizes strides) {
  return new_empty(tensor, sizes, aoti_torch_dtype_float32(), strides);
}

void* TorchAllocator::allocate(std::size_t bytes) {
  workspaces_.push_back(
      new_empty(tensor_, {static_cast<std::int64_t>(bytes)}, aoti_torch_dtype_uint8()));
  return workspaces_.back().mutable_data_ptr();
}

CUstream_st* current_stream_of(const Tensor& tensor) {
  void* stream = nullptr;
  if (tensor.is_cuda()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream));
  }
  return static_cast<CUstream_st*>(stream);
}

}  // namespace longwave::binding
