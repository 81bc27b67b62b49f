// The gated RMS norm, bound by memory: each direction reads and writes every tensor once. With
// r = rsqrt(mean(x^2) + eps), a the activated gate, and z = dY a weight:
//
//     y = r x a weight                 dX = r z - r^3 x mean(z x)
//     d gate = r x dY a' weight        d weight = sum over rows of r x dY a
//
// Roles      Up to a warp of adjacent lanes hold a row, two 16-byte vectors each, and sum over it
// by
//            shuffles. A block takes adjacent rows, some at a time, and loads the next while it
//            computes these. A wider row is cut into tiles, and `row_sums` makes a pass ahead.
// Shared     In the backward pass 8 KB, to add up the block's weight gradients. `column_sums` adds
// up
//            the blocks'.
#include <algorithm>
#include <bit>

#include "common/alignment.h"
#include "device/float_tensor.cuh"
#include "device/packed.cuh"
#include "device/sync.cuh"
#include "norm/dispatch.h"
#include "norm/plan.h"
#include "runtime/column_sums.h"
#include "runtime/gpu_call.h"

namespace longwave::norm {
namespace {

constexpr int kThreads = 128;
constexpr int kVectors = 2;
/// The times that a forward block takes more rows, over which it spreads the cost of its prologue.
constexpr int kForwardTurns = 4;
/// On a multiprocessor, as far as the registers allow.
template <bool Backward>
constexpr int kResidentBlocks = Backward ? 3 : 6;

/// The inputs are x, the gate and, backward, dY. The results are y, or dX and the gate's gradient.
template <bool Backward>
struct Params {
  static constexpr int kInputs = Backward ? 3 : 2;
  static constexpr int kResults = Backward ? 2 : 1;

  RowOffsets<kInputs + kResults> offsets;
  FloatTensor weight;
  const void* inputs[kInputs];
  void* results[kResults];
  float2* row_sums;  ///< of x^2 and of z x, where rows are cut into tiles
  float* partials;   ///< (gridDim.x, D), of the weight's gradient
  int rows;
  int width;
  int row_lanes;  ///< a power of two
  int block_rows;
  float eps;
  bool silu;
};

/// A thread's columns of a row: vector j begins `j * step` after `first`.
template <class T>
struct ThreadColumns {
  static constexpr int kVector = kRowAlignment / sizeof(T);
  static constexpr int kCount = kVectors * kVector;
  using Vector = Packed<T, kVector>;
  using Floats = float[kCount];

  struct Elements {
    Vector vectors[kVectors];
    __device__ float operator[](int i) const { return vectors[i / kVector][i % kVector]; }
  };

  int first;
  int step;
  int width;

  template <class P>
  __device__ ThreadColumns(const P& params, int tile)
      : first((tile * kVectors * params.row_lanes +
               (static_cast<int>(threadIdx.x) & (params.row_lanes - 1))) *
              kVector),
        step(params.row_lanes * kVector),
        width(params.width) {}

  __device__ int operator[](int i) const { return first + i / kVector * step + i % kVector; }

  [[nodiscard]] __device__ Elements load(const void* tensor, std::int64_t row, bool exists) const {
    Elements elements;
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const int column = first + j * step;
      elements.vectors[j] =
          Vector::load(static_cast<const T*>(tensor) + row + column, exists && column < width);
    }
    return elements;
  }

  __device__ void store(void* tensor, std::int64_t row, bool exists, const Floats& x) const {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const int column = first + j * step;
      Vector::round(reinterpret_cast<const float (&)[kVector]>(x[j * kVector]))
          .store(static_cast<T*>(tensor) + row + column, exists && column < width);
    }
  }

  /// The weight is padded with zeros to whole vectors of its own dtype.
  __device__ void load_weights(const FloatTensor& weight, Floats& to) const {
    Words<4> quads[kCount / 4];
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      quads[i / 4] = (*this)[i] < width ? weight.load_quad((*this)[i]) : Words<4>{};
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      weight.convert_quad(quads[i / 4], to + i);
    }
  }
};

/// A thread's part of one row of the inputs.
template <class T, bool Backward>
struct LoadedRow {
  using P = Params<Backward>;

  typename ThreadColumns<T>::Elements inputs[P::kInputs];
  std::int64_t result_offsets[P::kResults];

  __device__ void load(const P& params, const ThreadColumns<T>& columns, int row, bool exists) {
    const auto offsets = params.offsets[row];
#pragma unroll
    for (int i = 0; i < P::kInputs; ++i) {
      inputs[i] = columns.load(params.inputs[i], offsets[i], exists);
    }
#pragma unroll
    for (int i = 0; i < P::kResults; ++i) {
      result_offsets[i] = offsets[P::kInputs + i];
    }
  }

  [[nodiscard]] __device__ float x(int i) const { return inputs[0][i]; }
  [[nodiscard]] __device__ float d_y(int i) const { return inputs[P::kInputs - 1][i]; }

  /// The activated gate, and its derivative.
  [[nodiscard]] __device__ float2 gate(int i, bool silu) const {
    const float s = sigmoid(inputs[1][i]);
    const float activated = silu ? inputs[1][i] * s : s;
    return {activated, fmaf(activated, 1 - s, silu ? s : 0)};
  }

  /// The thread's terms of the sums of x^2 and of z x.
  [[nodiscard]] __device__ float2 sums(const float* weights, bool silu) const {
    float2 sums{0, 0};
#pragma unroll
    for (int i = 0; i < ThreadColumns<T>::kCount; ++i) {
      sums.x = fmaf(x(i), x(i), sums.x);
      if constexpr (Backward) {
        sums.y = fmaf(d_y(i) * gate(i, silu).x * weights[i], x(i), sums.y);
      }
    }
    return sums;
  }
};

template <bool Backward>
__device__ float2 sum_over_row(float2 sums, int row_lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    if (distance < row_lanes) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
      sums.y += Backward ? __shfl_xor_sync(kAllLanes, sums.y, distance) : 0;
    }
  }
  return sums;
}

/// A warp a row.
template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads)
    row_sums(const __grid_constant__ Params<Backward> params) {
  const int row = static_cast<int>(blockIdx.x) * (kThreads / kWarpThreads) + warp_index();
  float2 sums{0, 0};
#pragma unroll 1
  for (int tile = 0; tile * kWarpThreads * ThreadColumns<T>::kCount < params.width; ++tile) {
    const ThreadColumns<T> columns(params, tile);
    LoadedRow<T, Backward> loaded;
    typename ThreadColumns<T>::Floats weights;
    loaded.load(params, columns, row, row < params.rows);
    columns.load_weights(params.weight, weights);
    const float2 terms = loaded.sums(weights, params.silu);
    sums = {sums.x + terms.x, sums.y + terms.y};
  }
  sums = sum_over_row<Backward>(sums, kWarpThreads);
  if (row < params.rows && lane_index() == 0) {
    params.row_sums[row] = sums;
  }
}

template <class T>
__device__ void store_partials(const Params<true>& params, const ThreadColumns<T>& columns,
                               const typename ThreadColumns<T>::Floats& d_weights) {
  constexpr int kCount = ThreadColumns<T>::kCount;
  __shared__ float thread_sums[kCount][kThreads + 1];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    thread_sums[i][threadIdx.x] = d_weights[i];
  }
  __syncthreads();
  const int lanes = params.row_lanes;
  const int thread = static_cast<int>(threadIdx.x);
  for (int i = thread / lanes; i < kCount; i += kThreads / lanes) {
    float sum = 0;
    for (int other = thread % lanes; other < kThreads; other += lanes) {
      sum += thread_sums[i][other];
    }
    if (columns[i] < params.width) {
      params.partials[std::int64_t{blockIdx.x} * params.width + columns[i]] = sum;
    }
  }
}

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Backward>)
    gated_rms_norm(const __grid_constant__ Params<Backward> params) {
  using Columns = ThreadColumns<T>;
  pdl_wait_and_launch_dependents();
  const Columns columns(params, static_cast<int>(blockIdx.y));
  const int rows_at_a_time = kThreads / params.row_lanes;
  const int begin = static_cast<int>(blockIdx.x) * params.block_rows;
  const int end = min(begin + params.block_rows, params.rows);
  int row = begin + static_cast<int>(threadIdx.x) / params.row_lanes;
  LoadedRow<T, Backward> next;
  typename Columns::Floats weights;
  typename Columns::Floats d_weights = {};
  next.load(params, columns, row, row < end);
  columns.load_weights(params.weight, weights);
  const float inverse_width = 1.0F / static_cast<float>(params.width);

#pragma unroll 1
  for (int first = begin; first < end; first += rows_at_a_time, row += rows_at_a_time) {
    const LoadedRow<T, Backward> loaded = next;
    const bool exists = row < end;
    next.load(params, columns, row + rows_at_a_time, row + rows_at_a_time < end);
    float2 sums = sum_over_row<Backward>(loaded.sums(weights, params.silu), params.row_lanes);
    if (params.row_sums != nullptr && exists) {
      sums = params.row_sums[row];
    }
    const float r = exists ? rsqrtf(fmaf(sums.x, inverse_width, params.eps)) : 0;
    const float projection = r * sums.y * inverse_width;

    typename Columns::Floats results[Params<Backward>::kResults];
#pragma unroll
    for (int i = 0; i < Columns::kCount; ++i) {
      const float normed = r * loaded.x(i);
      const float2 gate = loaded.gate(i, params.silu);
      if constexpr (Backward) {
        const float gated = loaded.d_y(i) * gate.x;
        results[0][i] = r * fmaf(-projection, normed, gated * weights[i]);
        results[1][i] = normed * loaded.d_y(i) * gate.y * weights[i];
        d_weights[i] = fmaf(normed, gated, d_weights[i]);
      } else {
        results[0][i] = normed * gate.x * weights[i];
      }
    }
#pragma unroll
    for (int i = 0; i < Params<Backward>::kResults; ++i) {
      columns.store(params.results[i], loaded.result_offsets[i], exists, results[i]);
    }
  }
  if constexpr (Backward) {
    store_partials(params, columns, d_weights);
  }
}

/// `params` has its tensors. Returns the blocks that divide the rows.
template <bool Backward, class Args>
int launch(Params<Backward>& params, const Args& args, GpuCall& call) {
  params.rows = static_cast<int>(count_rows(args.x));
  params.width = static_cast<int>(args.weight.shape[0]);
  params.eps = args.eps;
  params.silu = args.activation == NormGate::kSilu;
  if (params.rows == 0 || params.width == 0) {
    return 0;
  }
  int blocks = 0;
  with_float_type(args.x.dtype, [&]<class T> {
    const unsigned lanes = ceil_div(params.width, ThreadColumns<T>::kCount);
    const int tiles = std::max(ceil_div<int>(lanes, kWarpThreads), 1);
    params.row_lanes = std::min<int>(std::bit_ceil(lanes), kWarpThreads);
    const int rows_at_a_time = kThreads / params.row_lanes;
    const int turns = ceil_div(params.rows, rows_at_a_time);
    const int wave = call.device().multiprocessors * kResidentBlocks<Backward>;
    // Backward, a single wave also bounds the partial results.
    const int block_turns = Backward ? ceil_div(turns, ceil_div(wave, tiles))
                                     : std::min(ceil_div(turns, wave), kForwardTurns);
    params.block_rows = rows_at_a_time * block_turns;
    blocks = ceil_div(params.rows, params.block_rows);
    params.partials = call.allocate<float>(Backward ? std::int64_t{blocks} * params.width : 0);
    if (tiles > 1) {
      params.row_sums = call.allocate<float2>(params.rows);
      call.launch(row_sums<T, Backward>, {.grid = dim3(turns), .threads = kThreads}, params);
    }
    call.launch(gated_rms_norm<T, Backward>,
                {.grid = dim3(blocks, tiles), .threads = kThreads, .pdl = true}, params);
  });
  return blocks;
}

}  // namespace

void forward_on_gpu(GatedRmsNormArgs args, GpuCall& call) {
  call.pad(args.x, args.gate, args.weight, args.y);
  Params<false> params{.offsets = RowOffsets<3>({args.x, args.gate, args.y}),
                       .weight = FloatTensor(args.weight),
                       .inputs = {args.x.data, args.gate.data},
                       .results = {args.y.data}};
  launch(params, args, call);
}

void backward_on_gpu(GatedRmsNormBackwardArgs args, GpuCall& call) {
  call.pad(args.x, args.gate, args.weight, args.d_y, args.d_x, args.d_gate);
  Params<true> params{
      .offsets = RowOffsets<5>({args.x, args.gate, args.d_y, args.d_x, args.d_gate}),
      .weight = FloatTensor(args.weight),
      .inputs = {args.x.data, args.gate.data, args.d_y.data},
      .results = {args.d_x.data, args.d_gate.data}};
  const int blocks = launch(params, args, call);
  launch_column_sums(params.partials, blocks, params.width, args.d_weight, call);
}

}  // namespace longwave::norm
