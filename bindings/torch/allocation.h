#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdint>
#include <span>

namespace longwave::binding {

/// A new uninitialised tensor on the device of `tensor`, which the caller owns. It is contiguous
/// if `strides` is empty. Out of memory, it throws PyTorch's own error for a GPU, and
/// std::bad_alloc for the CPU.
AtenTensorHandle allocate_tensor(AtenTensorHandle tensor, std::span<const std::int64_t> sizes,
                                 std::span<const std::int64_t> strides, std::int32_t dtype);

}  // namespace longwave::binding
