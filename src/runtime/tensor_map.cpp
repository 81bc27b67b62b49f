#include "runtime/tensor_map.h"

#include <array>
#include <cstdint>
#include <string>

#include "common/sequences.h"
#include "longwave/errors.h"
#include "runtime/driver.h"

namespace longwave {
namespace {

constexpr int kMapRank = 5;

}  // namespace

CUtensorMap make_tile_map(const TensorView& view, int tile_tokens) {
  // TMA lists axes from the innermost out. An axis of length 1 needs some legal stride.
  std::array<cuuint64_t, kMapRank> extents{1, 1, 1, 1, 1};
  std::array<cuuint64_t, kMapRank> strides{2, 16, 16, 16, 16};
  for (int i = 0; i < view.rank; ++i) {
    const int axis = view.rank - 1 - i;
    extents[i] = view.shape[axis];
    if (extents[i] > 1) {
      strides[i] = 2 * view.strides[axis];
    }
  }
  const std::array<cuuint32_t, kMapRank> box{64, 1, static_cast<cuuint32_t>(tile_tokens), 1, 1};
  const std::array<cuuint32_t, kMapRank> steps{1, 1, 1, 1, 1};

  CUtensorMap map;
  const CUresult result = driver().encode_tensor_map(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kMapRank, const_cast<void*>(view.data), extents.data(),
      &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw CudaError("cuTensorMapEncodeTiled failed with code " + std::to_string(result));
  }
  return map;
}

CUtensorMap make_varlen_map(const TensorView& view, int tile_tokens) {
  // Overlapping windows: number n holds the kMaxTokens tokens just before token n. A tile that
  // starts late in a window runs over its end, and is cut off there. A window starts before the
  // tensor, but a map's address must be valid, so an outer axis steps back by wrapping around 2^64.
  constexpr std::int64_t kWrappingStride = (std::int64_t{1} << 33);  // elements; times kMaxTokens
  static_assert(kMaxTokens == 1 << 30);
  const std::int64_t stride = view.shape[1] > 1 ? view.strides[1] : 8;
  TensorView windows = view;
  windows.rank = 5;
  windows.shape = {kMaxTokens + 1, view.shape[1] + 1, kMaxTokens, view.shape[2], view.shape[3]};
  windows.strides = {kWrappingStride - stride, stride, stride, view.strides[2], 1};
  return make_tile_map(windows, tile_tokens);
}

}  // namespace longwave
