#include "video/dispatch.h"

#include <algorithm>
#include <optional>

#include "common/sequences.h"
#include "longwave/errors.h"
#include "runtime/gpu_call.h"
#include "runtime/strided_copy.h"
#include "video/kernels.h"
#include "video/plan.h"

namespace longwave::video {
namespace {

/// Views a cache as (pools, NSLOT, S, NH, D). A pool that all requests share, by its rank or by a
/// zero stride, gives pools = 1.
template <class View>
View as_pools(View cache) {
  if (cache.rank == 4) {
    std::shift_right(cache.shape.begin(), cache.shape.end(), 1);
    std::shift_right(cache.strides.begin(), cache.strides.end(), 1);
    cache.rank = 5;
    cache.shape[0] = 1;
    cache.strides[0] = 0;
  } else if (cache.strides[0] == 0) {
    cache.shape[0] = std::min<std::int64_t>(cache.shape[0], 1);
  }
  return cache;
}

template <class View>
std::optional<View> as_pools(const std::optional<View>& cache) {
  return cache ? std::optional(as_pools(*cache)) : std::nullopt;
}

/// With the pools as they are given.
template <class Args>
Attention chunk_attention(const Args& args, GpuCall& call) {
  return {.q = call.aligned_input(args.q),
          .k = call.aligned_input(args.k_new),
          .v = call.aligned_input(args.v_new),
          .k_past = args.k_cache,
          .v_past = args.v_cache,
          .table = {args.frame_table, args.cache_frames, args.frame_bias},
          .frame_tokens = args.frame_tokens,
          .scale = args.scale.value()};
}

template <class Args>
Attention paged_attention(const Args& args, GpuCall& call) {
  Attention attention = chunk_attention(args, call);
  attention.k_past = call.aligned_input(as_pools(args.k_cache));
  attention.v_past = call.aligned_input(as_pools(args.v_cache));
  return attention;
}

/// An aligned view that, on Hopper, can also be read as one row of tokens.
TensorView clip_input(const TensorView& given, GpuCall& call) {
  const TensorView view = call.aligned_input(given);
  if (!call.device().use_sm90 || as_one_row(view)) {
    return view;
  }
  const MutableTensorView copy = call.allocate_like(view);
  if (!as_one_row(copy)) {
    throw Unsupported("block-causal attention on Hopper takes at most 2^30 tokens in a batch");
  }
  launch_padded_copy(view, copy, call);
  return copy;
}

template <class Args>
Attention clip_attention(const Args& args, Clip& clip, GpuCall& call) {
  const TensorView k = clip_input(args.k, call);
  const TensorView v = clip_input(args.v, call);
  return {.q = clip_input(args.q, call),
          .k = k,
          .v = v,
          .k_past = args.k_history ? clip_input(*args.k_history, call) : k,
          .v_past = args.v_history ? clip_input(*args.v_history, call) : v,
          .clip = &clip,
          .frame_tokens = args.layout.frame_tokens,
          .scale = args.scale.value()};
}

template <class Call>
void launch_forward(Call args, GpuCall& call) {
  call.align(args.o);
  with_arch(call.device().use_sm90, [&]<class Arch> { launch<Arch>(args, call); });
}

void launch_backward(BackwardCall args, GpuCall& call) {
  call.align(args.o, args.d_o, args.d_q, args.d_k, args.d_v, args.d_k_past, args.d_v_past);
  with_arch(call.device().use_sm90, [&]<class Arch> { launch<Arch>(args, call); });
}

}  // namespace

void run_on_gpu(const VideoAttentionArgs& args, GpuCall& call) {
  if (args.key_centres) {
    launch_forward(
        QuantizedCall{{chunk_attention(args, call), args.o, args.lse}, *args.key_centres}, call);
  } else {
    launch_forward(ForwardCall{paged_attention(args, call), args.o, args.lse}, call);
  }
}

void backward_on_gpu(const VideoAttentionBackwardArgs& args, GpuCall& call) {
  launch_backward({paged_attention(args, call), args.o, args.lse, args.d_o, args.d_lse, args.d_q,
                   args.d_k_new, args.d_v_new, as_pools(args.d_k_cache), as_pools(args.d_v_cache)},
                  call);
}

void run_clip_on_gpu(const BlockCausalArgs& args, GpuCall& call) {
  Clip clip(args.layout, args.q.shape[1], args.k_history.has_value());
  launch_forward(ForwardCall{clip_attention(args, clip, call), args.o, args.lse}, call);
}

void clip_backward_on_gpu(const BlockCausalBackwardArgs& args, GpuCall& call) {
  Clip clip(args.layout, args.q.shape[1], args.k_history.has_value());
  launch_backward({clip_attention(args, clip, call), args.o, args.lse, clip_input(args.d_o, call),
                   args.d_lse, args.d_q, args.d_k, args.d_v, args.d_k_history, args.d_v_history},
                  call);
}

}  // namespace longwave::video
