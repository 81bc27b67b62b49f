// l2norm as a pass of its own, for fp16. Half a warp takes a row, 16 bytes a lane at a time.
#include "comba/dispatch.h"
#include "comba/kernels.h"
#include "device/channels.cuh"
#include "device/global.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 16;
constexpr int kLaneVectors = kCombaMaxKeyDim / 8 / kRowLanes;

struct Params {
  Strided source;
  MutableStrided target;
  std::int64_t rows;
  int tokens;
  int heads;
  int key_dim;
};

__global__ void __launch_bounds__(kThreads) normalize_rows(const Params params) {
  const std::int64_t row = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) / kRowLanes;
  const int key_dim = row < params.rows ? params.key_dim : 0;
  const auto [batch, token, head] = TokenIndex::of(row, params.tokens, params.heads);
  const auto key = [](int i) { return 8 * (kRowLanes * i + lane_index() % kRowLanes); };

  Accumulator x[kLaneVectors];
  float square = 0;
#pragma unroll
  for (int i = 0; i < kLaneVectors; ++i) {
    x[i] = load_vec8(params.source.at<Float16>(batch, token, head) + key(i), key_dim - key(i));
    square += lane_dot(x[i], x[i]);
  }
  const float factor = rsqrtf(sum_over_lanes<kRowLanes>(square) + kL2NormEpsilon);
#pragma unroll
  for (int i = 0; i < kLaneVectors; ++i) {
    store_vec8(params.target.at<Float16>(batch, token, head) + key(i), key_dim - key(i),
               x[i] * factor);
  }
}

}  // namespace

TensorView launch_normalize(const TensorView& keys, GpuCall& call) {
  const auto [batch, tokens, heads, key_dim, unused] = keys.shape;
  const MutableTensorView copy = call.allocate_like(keys);
  const std::int64_t rows = batch * tokens * heads;
  call.launch(normalize_rows,
              {.grid = dim3(ceil_div(rows * kRowLanes, kThreads)), .threads = kThreads},
              Params{Strided(keys), MutableStrided(copy), rows, static_cast<int>(tokens),
                     static_cast<int>(heads), static_cast<int>(key_dim)});
  return copy;
}

}  // namespace longwave::comba
