#include "runtime/api.h"

#include <optional>
#include <string_view>

#include "cpu/elements.h"
#include "longwave/video.h"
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
  const std::int64_t tokens = args.q.shape[1];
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
  if (!is_multiple(tokens, args.frame_tokens)) {
    reject("q", concat("whole frames of frame_tokens = ", args.frame_tokens),
           concat(tokens, " tokens"));
  }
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
void check_call(const Args& args) {
  const Argument q("q", args.q);
  check_chunk(args, q);
  check_pools(args, q);
  check_tables(args, q);
  Argument("o", args.o).is_like(q);
}

template <class View>
void check_lse(std::string_view name, const std::optional<View>& lse, const TensorView& q) {
  if (lse) {
    Argument(name, *lse)
        .has_shape("(B, NH, CQ * S)", {q.shape[0], q.shape[2], q.shape[1]})
        .has_dtype(DType::kFloat32)
        .is_on_device_of(Argument("q", q));
  }
}

template <class Args>
void check_counts_and_slots(const Args& args, const Context& context) {
  const HostCopy table(args.frame_table, context);
  const HostCopy counts(args.cache_frames, context);
  const std::int64_t table_width = args.frame_table.shape[1];
  const std::int64_t slots = args.k_cache.shape[args.k_cache.rank - 4];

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
    check_call(args);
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

}  // namespace longwave
