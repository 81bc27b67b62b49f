// The convolution as it is defined, a channel of a sequence at a time.

#include <span>
#include <vector>

#include "conv/dispatch.h"
#include "cpu/elements.h"
#include "cpu/math.h"

namespace longwave::conv {
namespace {

/// One channel of a sequence in a tensor (B, T, G, C / G), as a view with the axis of time.
template <class View>
View channel_of(const View& tokens, const Span& span, std::int64_t channel) {
  View series =
      at(tokens, span.batch, span.first, channel / tokens.shape[3], channel % tokens.shape[3]);
  series.rank = 1;
  series.shape[0] = span.length;
  series.strides[0] = tokens.strides[1];
  return series;
}

struct Filter {
  Vector taps;
  float bias;

  template <class Args>
  Filter(const Args& args, std::int64_t channel)
      : taps(vector_of(at(args.weight, channel))),
        bias(args.bias ? load(at(*args.bias, channel)) : 0) {}

  /// `window` begins with the oldest of the inputs that a token sees.
  [[nodiscard]] float operator()(const float* window) const {
    float sum = bias;
    for (const float tap : taps) {
      sum += tap * *window++;
    }
    return sum;
  }
};

}  // namespace

void forward_on_cpu(ShortConvArgs args) {
  args.x = grouped(args.x);
  args.y = grouped(args.y);
  const Sequences sequences(args.x, args.cu_seqlens);
  const Slots slots = slots_of(args);
  const std::int64_t width = args.weight.shape[1];
  const std::int64_t history = args.state ? args.state->shape[2] : width - 1;
  zero_padding(args.y, sequences, slots);
#pragma omp parallel for
  for (std::int64_t channel = 0; channel < args.weight.shape[0]; ++channel) {
    const Filter filter(args, channel);
    for (int sequence = 0; sequence < sequences.count; ++sequence) {
      const Span span = sequences[sequence];
      if (span.length == 0 || slots[sequence] < 0) {
        continue;
      }
      Vector x(history + span.length);
      if (args.state && slots.is_read(sequence)) {
        load_row(at(*args.state, slots[sequence], channel), x);
      }
      load_row(channel_of(args.x, span, channel), std::span(x).subspan(history));
      Vector y(span.length);
      for (int t = 0; t < span.length; ++t) {
        const float sum = filter(&x[history + t - (width - 1)]);
        y[t] = args.silu ? sum * sigmoid(sum) : sum;
      }
      store_row(channel_of(args.y, span, channel), y);
      if (args.state) {
        store_row(at(*args.state, slots[sequence], channel), std::span(x).last(history));
      }
    }
  }
}

void backward_on_cpu(ShortConvBackwardArgs args) {
  args.x = grouped(args.x);
  args.d_y = grouped(args.d_y);
  args.d_x = grouped(args.d_x);
  const Sequences sequences(args.x, args.cu_seqlens);
  const std::int64_t width = args.weight.shape[1];
  zero_padding(args.d_x, sequences);
#pragma omp parallel for
  for (std::int64_t channel = 0; channel < args.weight.shape[0]; ++channel) {
    const Filter filter(args, channel);
    std::vector<double> d_taps(width);
    double d_bias = 0;
    for (int sequence = 0; sequence < sequences.count; ++sequence) {
      const Span span = sequences[sequence];
      Vector x(width - 1 + span.length);
      Vector d_x(x.size());
      load_row(channel_of(args.x, span, channel), std::span(x).last(span.length));
      const Vector d_y = vector_of(channel_of(args.d_y, span, channel));
      for (int t = 0; t < span.length; ++t) {
        const float sum = filter(&x[t]);
        const float d_sum = args.silu ? d_y[t] * sigmoid(sum) * (1 + sum * sigmoid(-sum)) : d_y[t];
        d_bias += d_sum;
        for (std::int64_t i = 0; i < width; ++i) {
          d_taps[i] += d_sum * x[t + i];
          d_x[t + i] += d_sum * filter.taps[i];
        }
      }
      store_row(channel_of(args.d_x, span, channel), std::span(d_x).last(span.length));
    }
    store_row(at(args.d_weight, channel), Vector(d_taps.begin(), d_taps.end()));
    if (args.d_bias) {
      store(at(*args.d_bias, channel), static_cast<float>(d_bias));
    }
  }
}

}  // namespace longwave::conv
