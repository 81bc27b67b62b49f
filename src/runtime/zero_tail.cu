// Only the device knows how long the tail is, so a fixed grid strides over it, 16 bytes a thread.

#include <algorithm>
#include <cstdint>

#include "common/sequences.h"
#include "common/strided.h"
#include "common/views.h"
#include "runtime/zero_tail.h"

namespace longwave {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kVectorBytes = sizeof(uint4);

struct ZeroParams {
  Sequences sequences;
  std::byte* data;
  std::int64_t token_bytes;  ///< from one token to the next
  std::int64_t head_bytes;
  std::int64_t heads;
  int row_bytes;
};

__global__ void __launch_bounds__(kThreads) zero_tail(const ZeroParams params) {
  const Sequences& sequences = params.sequences;
  const auto first =
      std::clamp<std::int64_t>(sequences.bounds[sequences.count], 0, sequences.tokens);
  const int vectors_per_row = ceil_div(params.row_bytes, kVectorBytes);
  const std::int64_t vectors = (sequences.tokens - first) * params.heads * vectors_per_row;

  for (std::int64_t vector = blockIdx.x * kThreads + threadIdx.x; vector < vectors;
       vector += gridDim.x * kThreads) {
    const std::int64_t index = vector / vectors_per_row;
    std::byte* row = params.data + (first + index / params.heads) * params.token_bytes +
                     index % params.heads * params.head_bytes;
    const int offset = static_cast<int>(vector % vectors_per_row) * kVectorBytes;
    if (offset + kVectorBytes <= params.row_bytes) {
      *reinterpret_cast<uint4*>(row + offset) = {};
    } else {
      for (int i = offset; i < params.row_bytes; ++i) {
        row[i] = {};
      }
    }
  }
}

}  // namespace

void launch_zero_tail(const MutableTensorView& target, const TensorView& cu_seqlens,
                      GpuCall& call) {
  if (is_empty(target)) {
    return;
  }
  const auto bytes = static_cast<std::int64_t>(element_bytes(target.dtype));
  const int blocks = call.device().multiprocessors * kBlocksPerMultiprocessor;
  call.launch(
      zero_tail, {.grid = dim3(blocks), .threads = kThreads},
      ZeroParams{.sequences = {target, cu_seqlens},
                 .data = static_cast<std::byte*>(target.data),
                 .token_bytes = target.strides[1] * bytes,
                 .head_bytes = target.strides[2] * bytes,
                 .heads = target.shape[2],
                 .row_bytes = static_cast<int>((target.rank == 4 ? target.shape[3] : 1) * bytes)});
}

}  // namespace longwave
