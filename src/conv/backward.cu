// The convolution's gradients, in one pass that reads x and dY and writes dX. With s the output
// before the activation, which is computed again, and w_lag the tap on the input `lag` tokens back:
//
//     dS[t] = dY[t] silu'(s[t])                   dX[t] = sum over lag of w_lag dS[t + lag]
//     d bias = sum over t of dS[t]                dw_lag = sum over t of dS[t] x[t - lag]
//
// Roles      A thread takes a few adjacent channels through a tile of tokens and the three after
// it.
//            The warps of a block take the same channels and different tiles.
// Shared     10 KB, to add up the warps' weight gradients. `column_sums` adds up the blocks'.
#include <algorithm>
#include <utility>

#include "conv/filter.cuh"
#include "conv/kernels.h"
#include "device/packed.cuh"
#include "device/sync.cuh"
#include "runtime/column_sums.h"

namespace longwave::conv {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kChannels = 4;
constexpr int kStageTokens = 4;
/// Bounds the partial results, at 20 MB.
constexpr int kMostBlocks = 8192;
/// A channel's weight gradients: the bias's, then the taps' by lag.
constexpr int kSums = 1 + kShortConvMaxWidth;

using Sums = float[kSums][kChannels];

/// On a multiprocessor, as far as the registers allow.
constexpr int resident_blocks(std::size_t element_bytes) { return element_bytes == 2 ? 4 : 2; }

struct Params {
  FilterParams filter;
  Strided x, d_y;
  MutableStrided d_x;
  TokenTiles tiles;
  float* partials;  ///< (gridDim.y, 1 + W, C): the bias's, then in the order of `weight`
  unsigned tile_count;
};

template <class T>
__device__ void run_tile(const Params& params, const ThreadChannels<kChannels>& channels,
                         const Filter<kChannels>& filter, const TokenTile& tile, Sums& sums) {
  using Vector = Packed<T, kChannels>;
  const int length = tile.span.length;
  const int loaded = min(length + kHalo, tile.rest);
  const T* x = channels.in<T>(params.x, tile.span) - kHalo * params.x.strides[1];
  const T* d_y = channels.in<T>(params.d_y, tile.span);
  T* d_x = channels.in<T>(params.d_x, tile.span) - kHalo * params.d_x.strides[1];

  Vector inputs[kHalo + kStageTokens], cotangents[kStageTokens];
  Vector next_inputs[kStageTokens], next_cotangents[kStageTokens];
  const auto load_stage = [&](int first) {
#pragma unroll
    for (int i = 0; i < kStageTokens; ++i, x += params.x.strides[1], d_y += params.d_y.strides[1]) {
      next_inputs[i] = Vector::load(x, first + i < loaded);
      next_cotangents[i] = Vector::load(d_y, first + i < loaded);
    }
  };
#pragma unroll
  for (int i = 0; i < kHalo; ++i, x += params.x.strides[1]) {
    inputs[kStageTokens + i] = Vector::load(x, kHalo - i <= tile.before);
  }
  load_stage(0);

  float d_s[kHalo + kStageTokens][kChannels] = {};
#pragma unroll 1
  for (int first = 0; first < length + kHalo; first += kStageTokens) {
#pragma unroll
    for (int i = 0; i < kHalo + kStageTokens; ++i) {
      inputs[i] = i < kHalo ? inputs[kStageTokens + i] : next_inputs[i - kHalo];
    }
#pragma unroll
    for (int i = 0; i < kStageTokens; ++i) {
      cotangents[i] = next_cotangents[i];
    }
    load_stage(first + kStageTokens);
#pragma unroll
    for (int i = 0; i < kStageTokens; ++i, d_x += params.d_x.strides[1]) {
      const int t = first + i;
      float gradients[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const auto input = [&](int lag) { return inputs[kHalo + i - lag][c]; };
        const float own = cotangents[i][c] * filter.slope(filter.sum(c, input));
        d_s[kHalo + i][c] = own;
        gradients[c] = filter.weighted_sum(c, 0, [&](int lag) { return d_s[i + lag][c]; });
        if (t < length) {
          sums[0][c] += own;
#pragma unroll
          for (int lag = 0; lag <= kHalo; ++lag) {
            sums[1 + lag][c] = fmaf(own, input(lag), sums[1 + lag][c]);
          }
        }
      }
      Vector::round(gradients).store(d_x, t >= kHalo && t < length + kHalo);
    }
#pragma unroll
    for (int i = 0; i < kHalo * kChannels; ++i) {
      d_s[i / kChannels][i % kChannels] = d_s[kStageTokens + i / kChannels][i % kChannels];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, resident_blocks(sizeof(T)))
    short_conv_backward(const __grid_constant__ Params params) {
  __shared__ float warp_sums[kWarps][kSums][kChannels][kWarpThreads];
  pdl_wait_and_launch_dependents();
  const int warp = warp_index();
  const ThreadChannels<kChannels> channels(params.filter, blockIdx.x * kWarpThreads + lane_index());
  Sums sums = {};
  if (channels.count > 0) {
    const Filter<kChannels> filter(params.filter, channels);
#pragma unroll 1
    for (unsigned index = blockIdx.y * kWarps + warp; index < params.tile_count;
         index += gridDim.y * kWarps) {
      if (const TokenTile tile = params.tiles[index]; tile.span.length > 0) {
        run_tile<T>(params, channels, filter, tile, sums);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kSums * kChannels; ++i) {
    warp_sums[warp][i / kChannels][i % kChannels][lane_index()] =
        sums[i / kChannels][i % kChannels];
  }
  __syncthreads();
  static_assert(kWarps == kChannels, "each warp adds up one of a lane's channels");
  const int width = params.filter.weight.length;
  const int all_channels = params.filter.groups * params.filter.group_channels;
  for (int i = 0; i <= width && warp < channels.count; ++i) {
    float sum = 0;
#pragma unroll
    for (const auto& of_warp : warp_sums) {
      sum += of_warp[i == 0 ? 0 : 1 + width - i][warp][lane_index()];
    }
    params.partials[(std::int64_t{blockIdx.y} * (1 + width) + i) * all_channels + channels.first +
                    warp] = sum;
  }
}

}  // namespace

void launch_backward(const ShortConvBackwardArgs& args, GpuCall& call) {
  const FilterParams filter(args);
  const int channel_blocks = ceil_div(filter.threads(kChannels), kWarpThreads);
  const int wave = call.device().multiprocessors * resident_blocks(element_bytes(args.x.dtype));
  const TokenTiles tiles{
      Sequences(args.x, args.cu_seqlens),
      backward_tile_tokens(args.x.shape[0] * args.x.shape[1], channel_blocks, kWarps, wave)};
  const int token_blocks = static_cast<int>(std::min<std::int64_t>(
      ceil_div(tiles.count(), kWarps), ceil_div(kMostBlocks, channel_blocks)));
  const std::int64_t channels = args.weight.shape[0];
  const std::int64_t block_stride = (1 + filter.weight.length) * channels;
  const Params params{.filter = filter,
                      .x = Strided(args.x),
                      .d_y = Strided(args.d_y),
                      .d_x = MutableStrided(args.d_x),
                      .tiles = tiles,
                      .partials = call.allocate<float>(token_blocks * block_stride),
                      .tile_count = static_cast<unsigned>(tiles.count())};
  if (token_blocks > 0) {
    with_float_type(args.x.dtype, [&]<class T> {
      call.launch(short_conv_backward<T>,
                  {.grid = dim3(channel_blocks, token_blocks), .threads = kThreads, .pdl = true},
                  params);
    });
  }

  MutableTensorView d_taps = args.d_weight;
  std::swap(d_taps.shape[0], d_taps.shape[1]);
  std::swap(d_taps.strides[0], d_taps.strides[1]);
  launch_column_sums(params.partials + channels, token_blocks, block_stride, d_taps, call);
  if (args.d_bias) {
    launch_column_sums(params.partials, token_blocks, block_stride, *args.d_bias, call);
  }
}

}  // namespace longwave::conv
