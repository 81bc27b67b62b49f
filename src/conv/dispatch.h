#pragma once

#include "common/slots.h"
#include "longwave/short_conv.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments, with at least one channel.
namespace longwave::conv {

/// With the four axes (B, T, G, C / G).
template <class View>
View grouped(View tokens) {
  if (tokens.rank == 3) {
    tokens.rank = 4;
    tokens.shape = {tokens.shape[0], tokens.shape[1], 1, tokens.shape[2]};
    tokens.strides = {tokens.strides[0], tokens.strides[1], 0, tokens.strides[2]};
  }
  return tokens;
}

inline Slots slots_of(const ShortConvArgs& args) {
  return {args.state_indices, args.has_state, args.state ? args.state->shape[0] : 0};
}

void forward_on_cpu(ShortConvArgs args);
void forward_on_gpu(ShortConvArgs args, GpuCall& call);

void backward_on_cpu(ShortConvBackwardArgs args);
void backward_on_gpu(ShortConvBackwardArgs args, GpuCall& call);

}  // namespace longwave::conv
