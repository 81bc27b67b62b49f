// The scan over segment summaries (segments.h). A block takes a few value columns of one row and
// head, a thread for each key. The steps are serial, but the transition matrices do not depend on
// them, so each part of one is loaded while the part before it is multiplied.
#include "comba/chunk/segments.h"
#include "common/strided.h"
#include "device/numeric.cuh"
#include "device/sync.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kColumns = 8;
constexpr int kMostKeys = 256;
constexpr int kPartColumns = 32;  // of a transition matrix

using Part = float[kPartColumns];
using Columns = float[kColumns];

/// A thread's row of the summaries of one head. Their keys are dense.
struct SummaryRow {
  float* first;  ///< column 0 of split 0
  std::int64_t split_stride;
  int column_stride;
  int transition_columns;

  __device__ float& operator()(int split, int column) const {
    return first[split * split_stride + column * column_stride];
  }

  __device__ void load_part(Part& part, int split, int first_column) const {
    const float* from = &(*this)(split, first_column - transition_columns);
#pragma unroll
    for (int j = 0; j < kPartColumns; ++j) {
      part[j] = from[j * column_stride];
    }
  }
};

__device__ void accumulate(Columns& state, const Part& part, const Columns* previous) {
#pragma unroll
  for (int j = 0; j < kPartColumns; ++j) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      state[i] += part[j] * previous[j][i];
    }
  }
}

/// M has columns up to a multiple of 64, and the block as many threads. Those past K hold zeros.
__global__ void __launch_bounds__(kMostKeys, 1)
    scan_segments(const __grid_constant__ SegmentStates states) {
  __shared__ __align__(16) Columns previous[kMostKeys];
  const int key = static_cast<int>(threadIdx.x);
  const int first_column = static_cast<int>(blockIdx.x) * kColumns;
  const int columns = key < states.key_dim ? min(kColumns, states.value_dim - first_column) : 0;
  const SummaryRow row{
      states.at_splits(0, static_cast<int>(blockIdx.y)).at<float>(min(key, states.key_dim - 1), 0),
      states.at_splits.byte_strides[0] / std::int64_t{sizeof(float)}, states.key_dim,
      states.transition_columns};
  const int begin = static_cast<int>(blockIdx.z) * states.segments.splits_per_row;
  const int end = begin + states.segments.splits_per_row;
  const auto load_columns = [&](Columns& to, int split) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      to[i] = i < columns ? row(split, first_column + i) : 0;
    }
  };
  pdl_launch_dependents();

  Columns state;
  Part even, odd;
  int last = -1;  // the split whose state is in `state`, and whose successor has a part in `even`
  for (int first = begin; first < end; first += kWarpThreads) {
    const int own = first + lane_index();
    unsigned chained = __ballot_sync(kAllLanes, own < end && states.before(own).from_split >= 0);
    for (; chained != 0; chained &= chained - 1) {
      const int split = first + __ffs(static_cast<int>(chained)) - 1;
      if (last != split - 1) {
        load_columns(state, split - 1);
        row.load_part(even, split, 0);
      }
      Columns from_zero;
      load_columns(from_zero, split);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        previous[key][i] = state[i];
        state[i] = 0;
      }
#pragma unroll 1
      for (int j = 0; j < row.transition_columns; j += 2 * kPartColumns) {
        row.load_part(odd, split, j + kPartColumns);
        __syncthreads();  // these also keep the loads ahead of the products
        accumulate(state, even, previous + j);
        const bool is_last = j + 2 * kPartColumns == row.transition_columns;
        row.load_part(even, min(split + is_last, end - 1), is_last ? 0 : j + 2 * kPartColumns);
        __syncthreads();
        accumulate(state, odd, previous + j + kPartColumns);
      }
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        state[i] = i < columns ? state[i] + from_zero[i] : 0;
        if (i < columns) {
          row(split, first_column + i) = state[i];
        }
      }
      last = split;
    }
  }
}

}  // namespace

void launch_scan(const SegmentStates& states, GpuCall& call) {
  const dim3 grid(ceil_div(states.value_dim, kColumns), states.heads,
                  states.segments.splits() / states.segments.splits_per_row);
  // Without PDL: started early, its blocks would crowd onto the multiprocessors that are idle.
  call.launch(scan_segments, {.grid = grid, .threads = states.transition_columns}, states);
}

}  // namespace longwave::comba
