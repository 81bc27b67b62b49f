// Two kernels. In the general one, a warp copies one row (the last axis) at a time, so the index
// arithmetic is paid once a row. A source that is dense along another axis, as a channel-major
// tensor is along time, is transposed tile by tile through shared memory.

#include <algorithm>
#include <cstdint>

#include "common/alignment.h"
#include "common/strided.h"
#include "device/numeric.cuh"
#include "runtime/strided_copy.h"

namespace longwave {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kBlocksPerMultiprocessor = 8;

struct CopyParams {
  TensorView source;
  MutableTensorView target;  ///< its rows may be longer, and then end in zeros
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
    for (std::int64_t i = threadIdx.x % kWarpThreads; i < target.shape[last]; i += kWarpThreads) {
      to[i * target.strides[last]] = i < source.shape[last] ? from[i * source.strides[last]] : 0;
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

constexpr int kTileRows = 128;
constexpr int kTileVectors = 8;  // of a row

/// The views are (three outer axes, rows, columns). The source is dense along the rows.
struct TransposeParams {
  TensorView source;
  MutableTensorView target;
  unsigned tiles[kMaxRank];
};

/// A thread loads elements of one row, as the source may have any alignment, and packs them into
/// vectors. Adjacent lanes have adjacent rows when loading, and adjacent vectors when storing.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const __grid_constant__ TransposeParams params) {
  constexpr int kWords = kRowAlignment / sizeof(Word);
  constexpr int kThreadVectors = kTileRows * kTileVectors / kThreads;
  constexpr int kRow = kMaxRank - 2;
  constexpr int kColumn = kMaxRank - 1;
  struct alignas(kRowAlignment) Vector {
    Word words[kWords];
  };
  __shared__ Vector tile[kTileRows][kTileVectors];

  const auto& [source, target, tiles] = params;
  const auto* from = static_cast<const Word*>(source.data);
  auto* to = static_cast<Word*>(target.data);
  int left[kMaxRank];  // from the tile's origin on
  unsigned rest = blockIdx.x;
#pragma unroll
  for (int axis = kColumn; axis >= 0; --axis) {
    const int step = axis == kColumn ? kTileVectors * kWords : axis == kRow ? kTileRows : 1;
    const std::int64_t origin = std::int64_t{rest % tiles[axis]} * step;
    rest /= tiles[axis];
    from += origin * source.strides[axis];
    to += origin * target.strides[axis];
    left[axis] = static_cast<int>(min(source.shape[axis] - origin, std::int64_t{step}));
  }

  const int thread = static_cast<int>(threadIdx.x);
  const int own_row = thread % kTileRows;
  const int first_vector = thread / kTileRows * kThreadVectors;
  const int columns = own_row < left[kRow] ? left[kColumn] - first_vector * kWords : 0;
  from += own_row + first_vector * kWords * source.strides[kColumn];
  Vector own[kThreadVectors];
#pragma unroll
  for (int i = 0; i < kThreadVectors * kWords; ++i, from += source.strides[kColumn]) {
    own[i / kWords].words[i % kWords] = i < columns ? *from : 0;
  }
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    tile[own_row][(first_vector + i) ^ (own_row % kTileVectors)] = own[i];
  }
  __syncthreads();
  const int vector = thread % kTileVectors;
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    const int row = (i * kThreads + thread) / kTileVectors;
    if (row < left[kRow] && vector * kWords < left[kColumn]) {
      reinterpret_cast<Vector*>(to + row * target.strides[kRow])[vector] =
          tile[row][vector ^ (row % kTileVectors)];
    }
  }
}

/// With all five axes, of which `row_axis` is the last but one.
template <class View>
View as_tiled(const View& view, int row_axis) {
  View tiled = view;
  tiled.shape.fill(1);
  int outer = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    const int to = axis == view.rank - 1 ? kMaxRank - 1 : axis == row_axis ? kMaxRank - 2 : outer++;
    tiled.shape[to] = view.shape[axis];
    tiled.strides[to] = view.strides[axis];
  }
  return tiled;
}

void launch_transpose(const TensorView& source, const MutableTensorView& target, int row_axis,
                      GpuCall& call) {
  TransposeParams params{as_tiled(source, row_axis), as_tiled(target, row_axis)};
  const auto bytes = static_cast<std::int64_t>(element_bytes(source.dtype));
  const std::int64_t steps[kMaxRank] = {1, 1, 1, kTileRows, kTileVectors * kRowAlignment / bytes};
  unsigned blocks = 1;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    blocks *= params.tiles[axis] = ceil_div(params.source.shape[axis], steps[axis]);
  }
  call.launch(bytes == 2 ? transpose_kernel<std::uint16_t> : transpose_kernel<std::uint32_t>,
              {.grid = dim3(blocks), .threads = kThreads}, params);
}

}  // namespace

void launch_padded_copy(const TensorView& source, const MutableTensorView& target, GpuCall& call) {
  const int last = source.rank - 1;
  const auto bytes = static_cast<std::int64_t>(element_bytes(source.dtype));
  for (int axis = 0; axis < last && source.strides[last] != 1 && bytes <= 4; ++axis) {
    if (source.strides[axis] == 1 && source.shape[axis] >= kWarpThreads) {
      launch_transpose(source, target, axis, call);
      return;
    }
  }
  MutableTensorView padded = target;
  padded.shape[last] = round_up(target.shape[last], kRowAlignment / bytes);
  launch_strided_copy(source, padded, call);
}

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
