// A warp copies one row (the last axis) at a time, so the index arithmetic is paid once a row.

#include <algorithm>
#include <cstdint>

#include "runtime/strided_copy.h"

namespace longwave {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kBlocksPerMultiprocessor = 8;

struct CopyParams {
  TensorView source;
  MutableTensorView target;
  std::int64_t rows;
};

template <class Word>
__global__ void __launch_bounds__(kThreads)
    strided_copy_kernel(const __grid_constant__ CopyParams params) {
  const auto& [source, target, rows] = params;
  const int last = source.rank - 1;
  const std::int64_t warps = std::int64_t{gridDim.x} * kWarps;
  const std::int64_t warp = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;

  for (std::int64_t row = warp; row < rows; row += warps) {
    const auto* from = static_cast<const Word*>(source.data);
    auto* to = static_cast<Word*>(target.data);
    std::int64_t rest = row;
    for (int axis = last - 1; axis >= 0; --axis) {
      const std::int64_t index = rest % source.shape[axis];
      rest /= source.shape[axis];
      from += index * source.strides[axis];
      to += index * target.strides[axis];
    }
    for (std::int64_t i = threadIdx.x % kWarpThreads; i < source.shape[last]; i += kWarpThreads) {
      to[i * target.strides[last]] = from[i * source.strides[last]];
    }
  }
}

auto kernel_for(DType dtype) {
  switch (element_bytes(dtype)) {
    case 2:
      return strided_copy_kernel<std::uint16_t>;
    case 4:
      return strided_copy_kernel<std::uint32_t>;
    default:
      return strided_copy_kernel<std::uint64_t>;
  }
}

}  // namespace

void launch_strided_copy(const TensorView& source, const MutableTensorView& target, GpuCall& call) {
  std::int64_t rows = 1;
  for (int axis = 0; axis < source.rank - 1; ++axis) {
    rows *= source.shape[axis];
  }
  const int resident_blocks = call.device().multiprocessors * kBlocksPerMultiprocessor;
  const std::int64_t blocks = std::min<std::int64_t>((rows + kWarps - 1) / kWarps, resident_blocks);
  call.launch(kernel_for(source.dtype), {.grid = dim3(blocks), .threads = kThreads},
              CopyParams{source, target, rows});
}

}  // namespace longwave
