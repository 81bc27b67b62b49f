// The scan over segment summaries (segments.h). A block takes a few value columns of one row and
// head, a thread for each key.
#include "comba/chunk/segments.h"
#include "common/strided.h"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kColumns = 8;
constexpr int kMostKeys = 256;
constexpr int kLoadsInFlight = 64;

__global__ void __launch_bounds__(kMostKeys, 1)
    scan_segments(const __grid_constant__ SegmentStates states) {
  __shared__ __align__(16) float previous[kMostKeys][kColumns];
  const int key = static_cast<int>(threadIdx.x);
  __builtin_assume(key < kMostKeys);
  const int first_column = static_cast<int>(blockIdx.x) * kColumns;
  const int columns = min(kColumns, states.value_dim - first_column);
  const int head = static_cast<int>(blockIdx.y);
  const int first_split = static_cast<int>(blockIdx.z) * states.segments.splits_per_row;

  // M has columns up to a multiple of 64. Those past K are multiplied by these zeros.
  for (int row = key + states.key_dim; row < kMostKeys; row += states.key_dim) {
    for (float& x : previous[row]) {
      x = 0;
    }
  }
  float state[kColumns] = {};
  for (int split = first_split; split < first_split + states.segments.splits_per_row; ++split) {
    const Segment segment = states.before(split);
    if (segment.sequence < 0) {
      continue;
    }
    const StateMatrix summary = states.at_splits(split, head);
    __builtin_assume(summary.data != nullptr);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      previous[key][i] = state[i];
      state[i] = i < columns ? summary(key, first_column + i) : 0;
    }
    if (segment.from_split < 0) {
      continue;
    }
    for (int first = 0; first < states.key_dim; first += kLoadsInFlight) {
      float transition[kLoadsInFlight];
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        transition[j] = __ldg(&summary(key, first + j - states.transition_columns));
      }
      __syncthreads();  // also keeps the loads together
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          state[i] += transition[j] * previous[first + j][i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (i < columns) {
        summary(key, first_column + i) = state[i];
      }
    }
  }
}

}  // namespace

void launch_scan(const SegmentStates& states, GpuCall& call) {
  const dim3 grid(ceil_div(states.value_dim, kColumns), states.heads,
                  states.segments.splits() / states.segments.splits_per_row);
  call.launch(scan_segments, {.grid = grid, .threads = states.key_dim}, states);
}

}  // namespace longwave::comba
