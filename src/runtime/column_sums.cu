// A block takes a few adjacent columns. Its threads divide the partial results among them.

#include "common/strided.h"
#include "device/float_tensor.cuh"
#include "device/sync.cuh"
#include "runtime/column_sums.h"

namespace longwave {
namespace {

constexpr int kThreads = 256;

struct SumParams {
  const float* partials;
  std::int64_t stride;
  MutableFloatTensor target;
  int count;
  int columns;
  int block_columns;  ///< a power of two
};

__global__ void __launch_bounds__(kThreads) column_sums(const SumParams params) {
  __shared__ float sums[kThreads];
  pdl_wait_and_launch_dependents();
  const int thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.y);
  const int column =
      static_cast<int>(blockIdx.x) * params.block_columns + thread % params.block_columns;
  const float* own = params.partials + std::int64_t{row} * params.columns + column;
  const int count = column < params.columns ? params.count : 0;
  float sum = 0;
#pragma unroll 8
  for (int i = thread / params.block_columns; i < count; i += kThreads / params.block_columns) {
    sum += own[i * params.stride];
  }
  for (int half = kThreads / 2; half >= params.block_columns; half /= 2) {
    sums[thread] = sum;
    __syncthreads();
    sum += thread < half ? sums[thread + half] : 0;
    __syncthreads();
  }
  if (thread < params.block_columns && column < params.columns) {
    params.target.store(row, column, 0, sum);
  }
}

}  // namespace

void launch_column_sums(const float* partials, int count, std::int64_t stride,
                        const MutableTensorView& target, GpuCall& call) {
  MutableTensorView matrix = target;
  if (target.rank == 1) {
    matrix.shape = {1, target.shape[0]};
    matrix.strides = {0, target.strides[0]};
  }
  const SumParams params{.partials = partials,
                         .stride = stride,
                         .target = MutableFloatTensor(matrix),
                         .count = count,
                         .columns = static_cast<int>(matrix.shape[1]),
                         .block_columns = count > kThreads ? 2 : kWarpThreads};
  const dim3 grid(ceil_div(params.columns, params.block_columns), matrix.shape[0]);
  call.launch(column_sums, {.grid = grid, .threads = kThreads, .pdl = true}, params);
}

}  // namespace longwave
