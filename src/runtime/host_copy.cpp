#include "runtime/host_copy.h"

#include <cstdint>

#include "common/views.h"

#if LONGWAVE_CUDA
#include "runtime/cuda_status.h"
#endif

namespace longwave {

HostCopy::HostCopy(const TensorView& view, [[maybe_unused]] const Context& context) : view_(view) {
#if LONGWAVE_CUDA
  if (view.device == kCpu || is_empty(view)) {
    return;
  }
  // Copies everything from the lowest element to the highest, so that the strides stay valid.
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis];
    (reach < 0 ? lowest : highest) += reach;
  }
  bytes_.resize((highest - lowest + 1) * element_bytes(view.dtype));
  check_cuda(cudaMemcpyAsync(bytes_.data(), address(view, lowest), bytes_.size(),
                             cudaMemcpyDeviceToHost, context.stream),
             "copy a tensor to the host");
  check_cuda(cudaStreamSynchronize(context.stream), "synchronise the stream");
  view_.device = kCpu;
  view_.data = &bytes_[-lowest * element_bytes(view.dtype)];
#endif
}

}  // namespace longwave
