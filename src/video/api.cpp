#include "runtime/api.h"

#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "common/sequences.h"
#include "cpu/elements.h"
#include "longwave/video.h"
#include "quantized/pools.h"
#include "runtime/checks.h"
#include "runtime/head_checks.h"
#include "runtime/host_copy.h"
#include "video/dispatch.h"

namespace longwave {
namespace {

template <class Args>
void check_chunk(const Args& args, const Argument& q) {
  q.has_shape("(B, CQ * S, NH, D)", {kAny, kAny, kAny, kAny});
  check_heads("q", args.q);
  Argument("k_new", args.k_new).is_like(q);
  Argument("v_new", args.v_new).is_like(q);
}

template <class Args>
void check_pools(const Args& args, const Argument& q) {
  const std::int64_t batch = args.q.shape[0];
  const std::int64_t heads = args.q.shape[2];
  const std::int64_t head_dim = args.q.shape[3];

  const Argument k_cache("k_cache", args.k_cache);
  if (args.k_cache.rank == 4) {
    k_cache.has_shape("(NSLOT, S, NH, D)", {kAny, kAny, heads, head_dim});
  } else {
    k_cache.has_shape("(B, NSLOT, S, NH, D)", {batch, kAny, kAny, heads, head_dim});
  }
  k_cache.has_dtype_of(q).is_on_device_of(q);
  Argument("v_cache", args.v_cache).is_like(k_cache);

  const std::int64_t slot_tokens = args.k_cache.shape[args.k_cache.rank - 3];
  if (args.frame_tokens != slot_tokens) {
    reject("frame_tokens", concat("the tokens in a slot of k_cache, ", slot_tokens),
           args.frame_tokens);
  }
}

void check_quantized_pools(const VideoAttentionArgs& args, const Argument& q) {
  quantized::check_pools(quantized::Pools{args.k_cache, args.v_cache, *args.key_centres},
                         args.frame_tokens);
  const Argument centres("key_centres", *args.key_centres);
  q.has_shape("(B, CQ * S, NH, D)", {centres.extent(0), kAny, centres.extent(2), centres.extent(3)})
      .has_dtype_of(centres)
      .is_on_device_of(centres);
}

template <class Args>
void check_tables(const Args& args, const Argument& q) {
  const std::int64_t batch = args.q.shape[0];
  const Argument frame_table("frame_table", args.frame_table);
  frame_table.has_shape("(B, P)", {batch, kAny}).has_dtype(DType::kInt32).is_on_device_of(q);
  Argument("cache_frames", args.cache_frames)
      .has_shape("(B)", {batch})
      .has_dtype(DType::kInt32)
      .is_on_device_of(q);
  if (args.frame_bias) {
    Argument("frame_bias", *args.frame_bias)
        .has_shape_of(frame_table)
        .has_dtype(DType::kFloat32)
        .is_on_device_of(q);
  }
}

/// Checks what both passes take.
template <class Args>
void check_call(const Args& args,
                void (*check_history)(const Args&, const Argument&) = check_pools) {
  const Argument q("q", args.q);
  check_chunk(args, q);
  check_history(args, q);
  if (!is_multiple(q.extent(1), args.frame_tokens)) {
    reject("q", concat("whole frames of frame_tokens = ", args.frame_tokens),
           concat(q.extent(1), " tokens"));
  }
  check_tables(args, q);
  Argument("o", args.o).is_like(q);
}

template <class View>
void check_lse(std::string_view name, const std::optional<View>& lse, const TensorView& q,
               std::string_view axes = "(B, NH, CQ * S)") {
  if (lse) {
    Argument(name, *lse)
        .has_shape(axes, {q.shape[0], q.shape[2], q.shape[1]})
        .has_dtype(DType::kFloat32)
        .is_on_device_of(Argument("q", q));
  }
}

std::int64_t slots_of(const VideoAttentionArgs& args) {
  return args.k_cache.shape[args.key_centres ? 1 : args.k_cache.rank - 4];
}

std::int64_t slots_of(const VideoAttentionBackwardArgs& args) {
  return args.k_cache.shape[args.k_cache.rank - 4];
}

template <class Args>
void check_counts_and_slots(const Args& args, const Context& context) {
  const HostCopy table(args.frame_table, context);
  const HostCopy counts(args.cache_frames, context);
  const std::int64_t table_width = args.frame_table.shape[1];
  const std::int64_t slots = slots_of(args);

  for (std::int64_t b = 0; b < args.q.shape[0]; ++b) {
    const std::int32_t count = element<std::int32_t>(at(counts.view(), b));
    if (count < 0 || count > table_width) {
      reject(concat("cache_frames[", b, "]"), concat("a count in [0, ", table_width, "]"), count);
    }
    for (std::int32_t frame = 0; frame < count; ++frame) {
      const std::int32_t slot = element<std::int32_t>(at(table.view(), b, frame));
      if (slot < 0 || slot >= slots) {
        reject(concat("frame_table[", b, ", ", frame, "]"), concat("a slot in [0, ", slots, ")"),
               slot);
      }
    }
  }
}

struct VideoAttention {
  using Args = VideoAttentionArgs;
  static constexpr auto on_cpu = video::run_on_cpu;
  static constexpr auto on_gpu = video::run_on_gpu;
  static constexpr auto check_values = check_counts_and_slots<Args>;

  static void check(const Args& args) {
    check_call(args, args.key_centres ? check_quantized_pools : check_pools<Args>);
    check_lse("lse", args.lse, args.q);
  }
};

struct VideoAttentionBackward {
  using Args = VideoAttentionBackwardArgs;
  static constexpr auto on_cpu = video::backward_on_cpu;
  static constexpr auto on_gpu = video::backward_on_gpu;
  static constexpr auto check_values = check_counts_and_slots<Args>;

  /// Without queries, the gradients of the caches are still zeroed.
  static TensorView result(const Args& args) {
    return is_empty(args.d_q) ? args.d_k_cache.value_or(args.d_v_cache.value_or(args.d_q))
                              : args.d_q;
  }

  static void check(const Args& args) {
    check_call(args);
    check_lse("lse", std::optional(args.lse), args.q);
    check_lse("d_lse", args.d_lse, args.q);
    Argument("d_o", args.d_o).is_like(Argument("o", args.o));
    Argument("d_q", args.d_q).is_like(Argument("q", args.q));
    Argument("d_k_new", args.d_k_new).is_like(Argument("k_new", args.k_new));
    Argument("d_v_new", args.d_v_new).is_like(Argument("v_new", args.v_new));
    if (args.d_k_cache) {
      Argument("d_k_cache", *args.d_k_cache).is_like(Argument("k_cache", args.k_cache));
    }
    if (args.d_v_cache) {
      Argument("d_v_cache", *args.d_v_cache).is_like(Argument("v_cache", args.v_cache));
    }
  }
};

void check_chunk_frames(const ClipLayout& layout, std::int64_t frames) {
  const auto* each = std::get_if<std::int64_t>(&layout.chunk_frames);
  std::int64_t left = frames;
  for (const std::int64_t count :
       each != nullptr ? std::span(each, 1) : std::get<1>(layout.chunk_frames)) {
    if (count < 1) {
      reject("chunk_frames", "1 or more frames in a chunk", count);
    }
    left = left < count ? -1 : left - count;
  }
  if (each == nullptr && left != 0) {
    reject("chunk_frames", concat("numbers that add up to the clip's ", frames, " frames"),
           left < 0 ? "more" : concat(frames - left));
  }
}

void check_layout(const ClipLayout& layout, std::int64_t tokens) {
  if (layout.frame_tokens < 1 || !is_multiple(tokens, layout.frame_tokens)) {
    reject("frame_tokens", concat("a positive divisor of the ", tokens, " tokens of q"),
           layout.frame_tokens);
  }
  check_chunk_frames(layout, tokens / layout.frame_tokens);
  if (layout.capacity && *layout.capacity < 1) {
    reject("capacity", "1 or more frames", *layout.capacity);
  }
  if (layout.sink < 0 || (layout.capacity && layout.sink >= *layout.capacity)) {
    reject("sink", "0 or more frames, and fewer than the capacity", layout.sink);
  }
}

constexpr std::string_view kClipLseAxes = "(B, NH, F * S)";

/// Checks what both passes take.
template <class Args>
void check_clip(const Args& args) {
  const Argument q("q", args.q);
  q.has_shape("(B, F * S, NH, D)", {kAny, kAny, kAny, kAny});
  check_heads("q", args.q);
  if (q.extent(1) > kMaxTokens) {
    reject("q", "at most 2^30 tokens", q.extent(1));
  }
  Argument("k", args.k).is_like(q);
  Argument("v", args.v).is_like(q);
  if (args.k_history.has_value() != args.v_history.has_value()) {
    reject("history", "keys and values, or neither", "one of them");
  }
  if (args.k_history) {
    Argument("k_history", *args.k_history).is_like(q);
    Argument("v_history", *args.v_history).is_like(q);
  }
  check_layout(args.layout, q.extent(1));
  Argument("o", args.o).is_like(q);
  check_lse("lse", std::optional(args.lse), args.q, kClipLseAxes);
}

struct BlockCausal {
  using Args = BlockCausalArgs;
  static constexpr auto on_cpu = video::run_clip_on_cpu;
  static constexpr auto on_gpu = video::run_clip_on_gpu;

  static void check(const Args& args) { check_clip(args); }
  static void check_values(const Args& /*args*/, const Context& /*context*/) {}
};

struct BlockCausalBackward {
  using Args = BlockCausalBackwardArgs;
  static constexpr auto on_cpu = video::clip_backward_on_cpu;
  static constexpr auto on_gpu = video::clip_backward_on_gpu;

  static TensorView result(const Args& args) { return args.d_q; }

  static void check(const Args& args) {
    check_clip(args);
    const Argument q("q", args.q);
    check_lse("d_lse", args.d_lse, args.q, kClipLseAxes);
    Argument("d_o", args.d_o).is_like(q);
    Argument("d_q", args.d_q).is_like(q);
    Argument("d_k", args.d_k).is_like(q);
    Argument("d_v", args.d_v).is_like(q);
    if (args.d_k_history) {
      check_gradient_of("k_history", args.k_history, "d_k_history", args.d_k_history);
    }
    if (args.d_v_history) {
      check_gradient_of("v_history", args.v_history, "d_v_history", args.d_v_history);
    }
  }
  static void check_values(const Args& /*args*/, const Context& /*context*/) {}
};

}  // namespace

std::size_t workspace_bytes(const VideoAttentionArgs& args) {
  return api::workspace_bytes<VideoAttention>(args);
}

void run(const VideoAttentionArgs& args, const Context& context) {
  api::run<VideoAttention>(args, context);
}

std::size_t workspace_bytes(const VideoAttentionBackwardArgs& args) {
  return api::workspace_bytes<VideoAttentionBackward>(args);
}

void run(const VideoAttentionBackwardArgs& args, const Context& context) {
  api::run<VideoAttentionBackward>(args, context);
}

std::size_t workspace_bytes(const BlockCausalArgs& args) {
  return api::workspace_bytes<BlockCausal>(args);
}

void run(const BlockCausalArgs& args, const Context& context) {
  api::run<BlockCausal>(args, context);
}

std::size_t workspace_bytes(const BlockCausalBackwardArgs& args) {
  return api::workspace_bytes<BlockCausalBackward>(args);
}

void run(const BlockCausalBackwardArgs& args, const Context& context) {
  api::run<BlockCausalBackward>(args, context);
}

}  // namespace longwave
