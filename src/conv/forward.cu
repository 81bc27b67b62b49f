// The convolution from zero states. It is bound by memory: each input is read once, but for a halo
// of three tokens a tile, which L2 serves.
//
// Roles      A thread takes a few adjacent channels through a tile of tokens, and a block adjacent
//            channels of one tile. The loads of a stage of tokens are in flight while the stage
//            before it is computed.
// Shared     None.
#include "conv/dispatch.h"
#include "conv/filter.cuh"
#include "conv/kernels.h"
#include "device/packed.cuh"
#include "device/sync.cuh"

namespace longwave::conv {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 4;
constexpr int kTileTokens = 32;

struct Params {
  FilterParams filter;
  Strided x;
  MutableStrided y;
  TokenTiles tiles;
  Slots slots;
  unsigned channel_blocks;
};

template <class T>
__global__ void __launch_bounds__(kThreads) short_conv(const __grid_constant__ Params params) {
  using Vector = Packed<T, kChannels>;
  constexpr int kStageTokens = 32 / sizeof(T);
  pdl_wait_and_launch_dependents();
  const ThreadChannels<kChannels> channels(
      params.filter, blockIdx.x % params.channel_blocks * kThreads + threadIdx.x);
  const TokenTile tile = params.tiles[blockIdx.x / params.channel_blocks];
  const int length = tile.span.length;
  if (channels.count == 0 || length == 0) {
    return;
  }
  const std::int64_t x_stride = params.x.strides[1];
  const std::int64_t y_stride = params.y.strides[1];
  const T* x = channels.template in<T>(params.x, tile.span) - kHalo * x_stride;
  T* y = channels.template in<T>(params.y, tile.span);
  if (tile.rest == 0 || params.slots[tile.sequence] < 0) {
#pragma unroll 1
    for (int t = 0; t < length; ++t) {
      Vector{}.store(y + t * y_stride, true);
    }
    return;
  }

  Vector inputs[kHalo + kStageTokens];
  Vector next[kStageTokens];
  const auto load_stage = [&](int first) {
#pragma unroll
    for (int i = 0; i < kStageTokens; ++i, x += x_stride) {
      next[i] = Vector::load(x, first + i < length);
    }
  };
#pragma unroll
  for (int i = 0; i < kHalo; ++i, x += x_stride) {
    inputs[kStageTokens + i] = Vector::load(x, kHalo - i <= tile.before);
  }
  load_stage(0);
  const Filter<kChannels> filter(params.filter, channels);

#pragma unroll 1
  for (int first = 0; first < length; first += kStageTokens) {
#pragma unroll
    for (int i = 0; i < kHalo + kStageTokens; ++i) {
      inputs[i] = i < kHalo ? inputs[kStageTokens + i] : next[i - kHalo];
    }
    load_stage(first + kStageTokens);
#pragma unroll
    for (int i = 0; i < kStageTokens; ++i, y += y_stride) {
      float outputs[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        outputs[c] =
            filter.activate(filter.sum(c, [&](int lag) { return inputs[kHalo + i - lag][c]; }));
      }
      Vector::round(outputs).store(y, first + i < length);
    }
  }
}

}  // namespace

void launch_forward(const ShortConvArgs& args, GpuCall& call) {
  const FilterParams filter(args);
  const Params params{.filter = filter,
                      .x = Strided(args.x),
                      .y = MutableStrided(args.y),
                      .tiles = {Sequences(args.x, args.cu_seqlens), kTileTokens},
                      .slots = slots_of(args),
                      .channel_blocks = ceil_div<unsigned>(filter.threads(kChannels), kThreads)};
  with_float_type(args.x.dtype, [&]<class T> {
    call.launch(short_conv<T>,
                {.grid = dim3(params.tiles.count() * params.channel_blocks),
                 .threads = kThreads,
                 .pdl = true},
                params);
  });
}

}  // namespace longwave::conv
