// Only the device knows where the padding is, so a fixed grid strides over it, 16 bytes a thread.

#include <algorithm>
#include <cstdint>

#include "common/sequences.h"
#include "common/strided.h"
#include "common/views.h"
#include "device/sync.cuh"
#include "runtime/zero_padding.h"

namespace longwave {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kVectorBytes = sizeof(uint4);

struct ZeroParams {
  Sequences sequences;
  Slots slots;
  std::byte* data;
  std::int64_t token_bytes;  ///< from one token to the next
  std::int64_t head_bytes;
  std::int64_t heads;
  int row_bytes;
};

__device__ void zero_tokens(const ZeroParams& params, const Span& span) {
  const int vectors_per_row = ceil_div(params.row_bytes, kVectorBytes);
  const std::int64_t vectors = span.length * params.heads * vectors_per_row;
  for (std::int64_t vector = blockIdx.x * kThreads + threadIdx.x; vector < vectors;
       vector += gridDim.x * kThreads) {
    const std::int64_t index = vector / vectors_per_row;
    std::byte* row = params.data + (span.first + index / params.heads) * params.token_bytes +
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

__global__ void __launch_bounds__(kThreads) zero_padding(const ZeroParams params) {
  pdl_launch_dependents();
  const Sequences& sequences = params.sequences;
  const int candidates = params.slots.indices.data != nullptr ? sequences.count : 0;
  const auto is_padding = [&](int sequence) {
    return sequence < candidates && params.slots[sequence] < 0 && sequences[sequence].length > 0;
  };
  for (int first = 0; first < candidates; first += kThreads) {
    if (__syncthreads_or(is_padding(first + static_cast<int>(threadIdx.x))) == 0) {
      continue;
    }
    for (int sequence = first; sequence < first + kThreads; ++sequence) {
      if (is_padding(sequence)) {
        zero_tokens(params, sequences[sequence]);
      }
    }
  }
  zero_tokens(params, sequences.tail());
}

}  // namespace

void launch_zero_padding(const MutableTensorView& target, const TensorView& cu_seqlens,
                         GpuCall& call, const Slots& slots) {
  if (is_empty(target)) {
    return;
  }
  const auto bytes = static_cast<std::int64_t>(element_bytes(target.dtype));
  const int blocks = call.device().multiprocessors * kBlocksPerMultiprocessor;
  call.launch(
      zero_padding, {.grid = dim3(blocks), .threads = kThreads},
      ZeroParams{.sequences = {target, cu_seqlens},
                 .slots = slots,
                 .data = static_cast<std::byte*>(target.data),
                 .token_bytes = target.strides[1] * bytes,
                 .head_bytes = target.strides[2] * bytes,
                 .heads = target.shape[2],
                 .row_bytes = static_cast<int>((target.rank == 4 ? target.shape[3] : 1) * bytes)});
}

}  // namespace longwave
