// A block chains the cuts of one row and head for a few value columns, a thread for each key.
#include "comba/states.h"
#include "common/strided.h"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kColumns = 8;
constexpr int kMostKeys = 256;
constexpr int kLoadsInFlight = 64;

__global__ void __launch_bounds__(kMostKeys, 1)
    scan_cuts(const __grid_constant__ Timeline timeline) {
  __shared__ __align__(16) float previous[kMostKeys][kColumns];
  const int key = static_cast<int>(threadIdx.x);
  __builtin_assume(key < kMostKeys);
  const int first_column = static_cast<int>(blockIdx.x) * kColumns;
  const int columns = min(kColumns, timeline.value_dim - first_column);
  const int head = static_cast<int>(blockIdx.y);
  const int first_cut = static_cast<int>(blockIdx.z) * timeline.segments.cuts_per_row;

  // M has columns up to a multiple of 64. Those past K meet zeros here.
  for (int row = key + timeline.key_dim; row < kMostKeys; row += timeline.key_dim) {
    for (float& x : previous[row]) {
      x = 0;
    }
  }
  float state[kColumns] = {};
  for (int cut = first_cut; cut < first_cut + timeline.segments.cuts_per_row; ++cut) {
    const Segment segment = timeline.segments.before(cut);
    if (segment.sequence < 0) {
      continue;
    }
    const StateMatrix summary = timeline.at_cuts(cut, head);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      previous[key][i] = state[i];
      state[i] = i < columns ? summary(key, first_column + i) : 0;
    }
    if (segment.from_cut < 0) {
      continue;
    }
    for (int first = 0; first < timeline.key_dim; first += kLoadsInFlight) {
      float transition[kLoadsInFlight];
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        transition[j] = __ldg(&summary(key, first + j - timeline.transition_columns));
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

void launch_scan(const Timeline& timeline, GpuCall& call) {
  const dim3 grid(ceil_div(timeline.value_dim, kColumns), timeline.heads,
                  timeline.segments.cuts() / timeline.segments.cuts_per_row);
  call.launch(scan_cuts, {.grid = grid, .threads = timeline.key_dim}, timeline);
}

}  // namespace longwave::comba
