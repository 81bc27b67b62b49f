// Tensors that the backward passes keep in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "longwave/tensor.h"
#include "runtime/gpu_call.h"

namespace longwave::based {

inline MutableTensorView allocate_dense(DType dtype, std::initializer_list<std::int64_t> shape,
                                        int device, GpuCall& call) {
  std::size_t bytes = element_bytes(dtype);
  for (const std::int64_t size : shape) {
    bytes *= size;
  }
  return MutableTensorView::dense(call.allocate<std::byte>(bytes), dtype, device, shape);
}

/// (B, T, heads) for the tokens of `v`. It is dense in T, as a block reads those of one head.
inline MutableTensorView allocate_factors(DType dtype, const TensorView& v, std::int64_t heads,
                                          GpuCall& call) {
  auto factors = allocate_dense(dtype, {v.shape[0], heads, v.shape[1]}, v.device, call);
  std::swap(factors.shape[1], factors.shape[2]);
  std::swap(factors.strides[1], factors.strides[2]);
  return factors;
}

}  // namespace longwave::based
