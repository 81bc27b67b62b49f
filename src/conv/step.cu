// The part of the convolution that touches states: a sequence's first outputs, and its last inputs.
// In decoding that is the whole call. A thread takes one channel of one sequence, so that adjacent
// threads are near each other in a state of either order of axes.
#include "conv/dispatch.h"
#include "conv/filter.cuh"
#include "conv/kernels.h"
#include "device/channels.cuh"
#include "device/sync.cuh"

namespace longwave::conv {
namespace {

constexpr int kThreads = 256;

struct Params {
  FilterParams filter;
  Channels<const void> x;
  Channels<void> y;
  Windows state;
  Sequences sequences;
  Slots slots;
  int outputs;
};

template <class T>
__global__ void __launch_bounds__(kThreads) short_conv_step(const __grid_constant__ Params params) {
  pdl_wait_and_launch_dependents();
  const ThreadChannels<1> channel(params.filter, blockIdx.y * kThreads + threadIdx.x);
  const int sequence = static_cast<int>(blockIdx.x);
  const bool is_tail = sequence == params.sequences.count;
  const Span span = is_tail ? params.sequences.tail() : params.sequences[sequence];
  if (channel.count == 0 || span.length == 0) {
    return;
  }
  const TokenIndex start{span.batch, span.first, channel.group};
  const T* x = params.x.at<T>(start, channel.in_group);
  T* y = params.y.at<T>(start, channel.in_group);
  T input = *x;
  const int slot = is_tail ? -1 : params.slots[sequence];
  const std::int64_t in_state = params.state.tensor.values.index(slot, channel.first, 0);
  const Words<4> bits =
      slot >= 0 && params.slots.is_read(sequence) ? params.state.load(in_state) : Words<4>{};
  const Filter<1> filter(params.filter, channel);
  Windows::Floats window;
  params.state.convert(bits, window);

#pragma unroll 1
  for (int t = 0;;) {
#pragma unroll
    for (int i = 0; i <= kHalo; ++i) {
      window[i] = i < kHalo ? window[i + 1] : static_cast<float>(input);
    }
    if (t < params.outputs) {
      const float sum = filter.sum(0, [&](int lag) { return window[kHalo - lag]; });
      y[t * params.y.token_stride()] = static_cast<T>(slot < 0 ? 0 : filter.activate(sum));
    }
    if (++t == span.length) {
      break;
    }
    t = t < params.outputs ? t : max(t, span.length - Windows::kLength);
    input = x[t * params.x.token_stride()];
  }
  if (slot >= 0) {
    params.state.store(in_state, window);
  }
}

}  // namespace

void launch_step(const ShortConvArgs& args, int outputs, GpuCall& call) {
  const FilterParams filter(args);
  const Params params{.filter = filter,
                      .x = Channels(args.x),
                      .y = Channels(args.y),
                      .state = Windows(*args.state),
                      .sequences = Sequences(args.x, args.cu_seqlens),
                      .slots = slots_of(args),
                      .outputs = outputs};
  const dim3 grid(params.sequences.count + (args.cu_seqlens ? 1 : 0),
                  ceil_div(filter.threads(1), kThreads));
  with_float_type(args.x.dtype, [&]<class T> {
    call.launch(short_conv_step<T>, {.grid = grid, .threads = kThreads, .pdl = true}, params);
  });
}

}  // namespace longwave::conv
