// A thread's channels of the convolution, and their weights.
#pragma once

#include <cstdint>

#include "common/strided.h"
#include "conv/plan.h"
#include "device/float_tensor.cuh"
#include "device/packed.cuh"

namespace longwave::conv {

/// A weight (C, W) or a state (N, C, W or W - 1). Its last axis is a window of time, oldest first.
struct Windows {
  static constexpr int kLength = kShortConvMaxWidth;
  using Floats = float[kLength];  ///< a shorter window is their end, after zeros

  FloatTensor tensor;
  std::int64_t stride;
  int length;
  bool are_quads;  ///< one instruction moves each, which is several times fewer in all

  explicit Windows(const TensorView& view)
      : tensor(view),
        stride(view.strides[view.rank - 1]),
        length(static_cast<int>(view.shape[view.rank - 1])) {
    const auto& strides = tensor.values.strides;
    are_quads = length == kLength && stride == 1 &&
                (strides[0] | strides[view.rank - 2]) % 4 == 0 &&
                reinterpret_cast<std::uintptr_t>(view.data) % (4 * element_bytes(view.dtype)) == 0;
  }

  /// `index` is that of the window's first element.
  [[nodiscard]] __device__ Words<4> load(std::int64_t index) const {
    if (are_quads) {
      return tensor.load_quad(index);
    }
    Words<4> bits{};
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (i >= kLength - length) {
        bits.words[i] = tensor.load_element(index);
        index += stride;
      }
    }
    return bits;
  }

  __device__ void convert(const Words<4>& bits, Floats& to) const {
    if (are_quads) {
      tensor.convert_quad(bits, to);
      return;
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      to[i] = tensor.convert(bits.words[i]);
    }
  }

  /// For a tensor that may be written.
  __device__ void store(std::int64_t index, const Floats& x) const {
    const auto store_as = [&]<class T> {
      T* to = const_cast<T*>(tensor.values.at<T>(0)) + index;
      if (are_quads) {
        Packed<T, kLength>::round(x).store(to, true);
        return;
      }
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (i >= kLength - length) {
          *to = static_cast<T>(x[i]);
          to += stride;
        }
      }
    };
    tensor.is_float     ? store_as.template operator()<float>()
    : tensor.is_float16 ? store_as.template operator()<Float16>()
                        : store_as.template operator()<BFloat16>();
  }
};

struct FilterParams {
  Windows weight;
  FloatTensor bias;
  int groups;
  int group_channels;
  bool silu;

  template <class Args>
  explicit FilterParams(const Args& args)
      : weight(args.weight),
        bias(args.bias.value_or(TensorView{})),
        groups(static_cast<int>(args.x.shape[2])),
        group_channels(static_cast<int>(args.x.shape[3])),
        silu(args.silu) {}

  /// The threads that cover all channels, with `channels` each.
  [[nodiscard]] constexpr int threads(int channels) const {
    return groups * ceil_div(group_channels, channels);
  }
};

/// `Count` adjacent channels of one group.
template <int Count>
struct ThreadChannels {
  int group;
  int in_group;  ///< the number of the first there
  int first;     ///< its number among all C
  int count;     ///< that exist; 0 for a thread that is left over

  __device__ ThreadChannels(const FilterParams& params, unsigned thread) {
    const unsigned group_threads = ceil_div(params.group_channels, Count);
    group = static_cast<int>(thread / group_threads);
    in_group = static_cast<int>(thread % group_threads) * Count;
    first = group * params.group_channels + in_group;
    count = group < params.groups ? min(params.group_channels - in_group, Count) : 0;
  }

  /// At the first token of `span`, in a tensor with dense rows.
  template <class T, class Void>
  __device__ auto* in(const BasicStrided<Void>& tokens, const Span& span) const {
    return tokens.template at<T>(span.batch, span.first, group) + in_group;
  }
};

/// Every width runs as 4. The taps that a narrower one lacks are skipped by predicates, since a
/// weight of zero would still pass a NaN on.
template <int Count>
class Filter {
 public:
  /// It waits for its loads, so others should be in flight already. Channels that do not exist
  /// repeat the last that does.
  __device__ Filter(const FilterParams& params, const ThreadChannels<Count>& channels)
      : params_(params) {
    const auto channel = [&](int c) { return channels.first + min(c, channels.count - 1); };
    Words<4> bits[Count];
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      bits[c] = params.weight.load(params.weight.tensor.values.index(channel(c), 0, 0));
    }
    if (params.bias.exists()) {
#pragma unroll
      for (int c = 0; c < Count; ++c) {
        bias_[c] = params.bias.convert(params.bias.load(channel(c)));
      }
    }
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      params.weight.convert(bits[c], taps_[c]);
    }
  }

  /// Whether a token sees the input `lag` tokens before it.
  [[nodiscard]] __device__ bool has(int lag) const {
    return lag < 2 || lag < params_.weight.length;
  }

  /// `start` plus the sum over the lags of channel c's tap times `value(lag)`.
  template <class Value>
  __device__ float weighted_sum(int c, float start, Value value) const {
#pragma unroll
    for (int lag = kHalo; lag >= 0; --lag) {
      if (has(lag)) {
        start = fmaf(taps_[c][kHalo - lag], value(lag), start);
      }
    }
    return start;
  }

  /// Channel c's output before the activation, from its inputs by lag.
  template <class Input>
  __device__ float sum(int c, Input input) const {
    return weighted_sum(c, bias_[c], input);
  }

  [[nodiscard]] __device__ float activate(float sum) const {
    return params_.silu ? sum * sigmoid(sum) : sum;
  }

  [[nodiscard]] __device__ float slope(float sum) const {
    const float s = sigmoid(sum);
    return params_.silu ? fmaf(sum * s, 1 - s, s) : 1;
  }

 private:
  const FilterParams& params_;
  Windows::Floats taps_[Count];
  float bias_[Count] = {};
};

}  // namespace longwave::conv
