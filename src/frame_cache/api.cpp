#include "runtime/api.h"

#include "common/alignment.h"
#include "cpu/elements.h"
#include "frame_cache/dispatch.h"
#include "frame_cache/stamps.h"
#include "frame_cache/window.h"
#include "longwave/frame_cache.h"
#include "quantized/format.h"
#include "quantized/pools.h"
#include "runtime/checks.h"
#include "runtime/head_checks.h"
#include "runtime/host_copy.h"

namespace longwave {
namespace {

void check_pools(const FrameCache& cache, const Argument& k_cache) {
  if (cache.key_centres) {
    quantized::check_pools(
        quantized::MutablePools{cache.k_cache, cache.v_cache, *cache.key_centres},
        cache.frame_tokens);
    return;
  }
  k_cache.has_shape("(B, C, S, NH, D)", {kAny, kAny, kAny, kAny, kAny});
  check_heads("k_cache", cache.k_cache);
  Argument("v_cache", cache.v_cache).is_like(k_cache);
  if (k_cache.extent(2) == 0) {
    reject("k_cache", "frames of at least one token", 0);
  }
  if (cache.k_cache.device != kCpu && !is_empty(cache.k_cache) &&
      !(has_aligned_rows(cache.k_cache) && has_aligned_rows(cache.v_cache))) {
    reject("k_cache and v_cache", "dense rows aligned to 16 bytes on a GPU", "other strides");
  }
}

void check_tables(const FrameCache& cache, const Argument& k_cache) {
  const std::int64_t batch = k_cache.extent(0);
  const std::int64_t capacity = k_cache.extent(1);
  if (cache.sink < 0 || cache.sink >= capacity) {
    reject("sink", concat("0 or more frames, and fewer than the capacity of ", capacity),
           cache.sink);
  }
  Argument("frame_table", cache.frame_table)
      .has_shape("(B, C)", {batch, capacity})
      .has_dtype(DType::kInt32)
      .is_on_device_of(k_cache);
  Argument("cache_frames", cache.cache_frames)
      .has_shape("(B)", {batch})
      .has_dtype(DType::kInt32)
      .is_on_device_of(k_cache);
  Argument("frames_seen", cache.frames_seen)
      .has_shape("(B)", {batch})
      .has_dtype(DType::kInt64)
      .is_on_device_of(k_cache);
  if (cache.stamps) {
    Argument("stamps", *cache.stamps)
        .has_shape("(B, C)", {batch, capacity})
        .has_dtype(DType::kInt64)
        .is_on_device_of(k_cache);
  }
}

void check_chunk(const FrameWriteArgs& args) {
  const FrameCache& cache = args.cache;
  // Either is (B, C, ..., NH, D), in the dtype of the frames.
  const TensorView stored = cache.key_centres.value_or(cache.k_cache);
  const Argument model(cache.key_centres ? "key_centres" : "k_cache", stored);
  const std::int64_t capacity = model.extent(1);
  const std::int64_t frame_tokens = frame_cache::frame_tokens_of(cache);
  const Argument k("k", args.k);
  k.has_shape("(B, CQ * S, NH, D)",
              {model.extent(0), kAny, model.extent(stored.rank - 2), model.extent(stored.rank - 1)})
      .has_dtype_of(model)
      .is_on_device_of(model);
  Argument("v", args.v).is_like(k);
  if (!is_multiple(args.k.shape[1], frame_tokens)) {
    reject("k", concat("whole frames of frame_tokens = ", frame_tokens),
           concat(args.k.shape[1], " tokens"));
  }

  const std::int64_t frames = frame_cache::frames_in_chunk(args);
  if (!args.start) {
    if (const std::int64_t most = capacity - args.cache.sink; frames > most) {
      reject("k", concat("at most capacity - sink = ", most, " frames"), frames);
    }
  } else if (*args.start < -capacity || *args.start > (*args.start < 0 ? 0 : capacity) - frames) {
    reject("start", concat("a position with room for ", frames, " of the ", capacity, " frames"),
           *args.start);
  }
}

struct FrameWrite {
  using Args = FrameWriteArgs;
  static constexpr auto on_cpu = frame_cache::write_frames_on_cpu;
  static constexpr auto on_gpu = frame_cache::write_frames_on_gpu;

  static TensorView result(const Args& args) { return args.cache.frame_table; }

  static void check(const Args& args) {
    const Argument k_cache("k_cache", args.cache.k_cache);
    check_pools(args.cache, k_cache);
    check_tables(args.cache, k_cache);
    check_chunk(args);
  }

  static void check_values(const Args& args, const Context& context) {
    const HostCopy counts(TensorView(args.cache.frames_seen), context);
    const auto placement = frame_cache::Placement::of(args);
    const std::int64_t frames = frame_cache::frames_in_chunk(args);
    for (std::int64_t b = 0; b < args.k.shape[0]; ++b) {
      const std::int64_t seen = element<std::int64_t>(at(counts.view(), b));
      if (!frame_cache::is_frame_count(seen)) {
        reject(concat("frames_seen[", b, "]"), "a count in [0, 2^62]", seen);
      }
      for (std::int64_t index = 0; index < frames; ++index) {
        if (placement.slot(index, seen) == frame_cache::kNoSlot) {
          reject("start",
                 concat("a position with room for ", frames, " of the ",
                        placement.window.held(seen), " frames that request ", b, " holds"),
                 *args.start);
        }
      }
    }
  }
};

struct FrameChecking {
  using Args = FrameCheckArgs;
  static constexpr auto on_cpu = frame_cache::check_frames_on_cpu;
  static constexpr auto on_gpu = frame_cache::check_frames_on_gpu;

  static TensorView result(const Args& args) { return args.checked_frames; }

  static void check(const Args& args) {
    const Argument table("frame_table", args.frame_table);
    const Argument counts("cache_frames", args.cache_frames);
    const Argument stamps("stamps", args.stamps);
    table.has_shape("(B, C)", {kAny, kAny}).has_dtype(DType::kInt32);
    counts.has_shape("(B)", {args.frame_table.shape[0]}).has_dtype_of(table).is_on_device_of(table);
    stamps.has_shape_of(table).has_dtype(DType::kInt64).is_on_device_of(table);
    Argument("current_stamps", args.current_stamps).is_like(stamps);
    Argument("checked_frames", args.checked_frames).is_like(counts);
  }

  static void check_values(const Args& args, const Context& context) {
    const HostCopy table(args.frame_table, context), counts(args.cache_frames, context);
    const HostCopy stamps(args.stamps, context), current_stamps(args.current_stamps, context);
    const auto check = frame_cache::FrameCheck::of(
        {table.view(), counts.view(), stamps.view(), current_stamps.view(), args.checked_frames});
    for (std::int64_t b = 0; b < args.frame_table.shape[0]; ++b) {
      for (std::int64_t position = 0; position < check.capacity; ++position) {
        if (check.is_overwritten(b, position)) {
          reject("FrameCache", "the frames that attention reads to stay until its backward pass",
                 concat("frame ", position, " of request ", b, " overwritten"));
        }
      }
    }
  }
};

struct FrameHashing {
  using Args = FrameChecksumArgs;
  static constexpr auto on_cpu = frame_cache::hash_frames_on_cpu;
  static constexpr auto on_gpu = frame_cache::hash_frames_on_gpu;

  static TensorView result(const Args& args) { return args.checksums; }

  static void check(const Args& args) {
    const Argument k_cache("k_cache", args.k_cache);
    const Argument table("frame_table", args.frame_table);
    k_cache.has_shape("(B, NSLOT, S, NH, D)", {kAny, kAny, kAny, kAny, kAny});
    check_heads("k_cache", args.k_cache);
    Argument("v_cache", args.v_cache).is_like(k_cache);
    const std::int64_t batch = k_cache.extent(0);
    table.has_shape("(B, P)", {batch, kAny}).has_dtype(DType::kInt32).is_on_device_of(k_cache);
    Argument("cache_frames", args.cache_frames)
        .has_shape("(B)", {batch})
        .has_dtype_of(table)
        .is_on_device_of(table);
    Argument("checksums", args.checksums)
        .has_shape("(B, P, S)", {batch, table.extent(1), k_cache.extent(2)})
        .has_dtype(DType::kInt64)
        .is_on_device_of(table);
  }

  /// Counts and slots out of range are left to attention.
  static void check_values(const Args& /*args*/, const Context& /*context*/) {}
};

}  // namespace

QuantizedFrameBytes quantized_frame_bytes(std::int64_t frame_tokens, std::int64_t head_dim) {
  quantized::check_sizes(frame_tokens, head_dim);
  const quantized::Format format(frame_tokens, head_dim);
  return {format.key_bytes(), format.value_bytes()};
}

std::size_t workspace_bytes(const FrameWriteArgs& args) {
  return api::workspace_bytes<FrameWrite>(args);
}

void run(const FrameWriteArgs& args, const Context& context) {
  api::run<FrameWrite>(args, context);
}

std::size_t workspace_bytes(const FrameCheckArgs& args) {
  return api::workspace_bytes<FrameChecking>(args);
}

void run(const FrameCheckArgs& args, const Context& context) {
  api::run<FrameChecking>(args, context);
}

std::size_t workspace_bytes(const FrameChecksumArgs& args) {
  return api::workspace_bytes<FrameHashing>(args);
}

void run(const FrameChecksumArgs& args, const Context& context) {
  api::run<FrameHashing>(args, context);
}

}  // namespace longwave
