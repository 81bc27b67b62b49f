#include <bit>

#include "cpu/elements.h"
#include "cpu/math.h"
#include "frame_cache/checksums.h"
#include "frame_cache/dispatch.h"
#include "frame_cache/stamps.h"
#include "frame_cache/window.h"
#include "quantized/pools.h"

namespace longwave::frame_cache {
namespace {

/// Fills a `slot` (S, NH, D) with the tokens of a `chunk` (CQ * S, NH, D) from `first` on.
void copy_frame(const TensorView& chunk, std::int64_t first, const MutableTensorView& slot) {
  Vector row(slot.shape[2]);
  for (std::int64_t t = 0; t < slot.shape[0]; ++t) {
    for (std::int64_t head = 0; head < slot.shape[1]; ++head) {
      load_row(at(chunk, first + t, head), row);
      store_row(at(slot, t, head), row);
    }
  }
}

/// Of one token's keys and values (NH, D).
std::uint64_t checksum(const TensorView& k, const TensorView& v) {
  std::uint64_t sum = 0;
  std::uint32_t index = 0;
  for (const TensorView& token : {k, v}) {
    for (std::int64_t head = 0; head < token.shape[0]; ++head) {
      for (const float x : vector_of(at(token, head))) {
        sum += weighted(std::bit_cast<std::uint32_t>(x), index++);
      }
    }
  }
  return sum;
}

}  // namespace

void write_frames_on_cpu(const FrameWriteArgs& args) {
  const FrameCache& cache = args.cache;
  const auto placement = Placement::of(args);
  const std::int64_t frames = frames_in_chunk(args);

  for (std::int64_t b = 0; b < args.k.shape[0]; ++b) {
    auto& seen = element<std::int64_t>(at(cache.frames_seen, b));
    for (std::int64_t index = 0; index < frames; ++index) {
      const std::int64_t first = index * frame_tokens_of(cache);
      const int slot = placement.slot(index, seen);
      if (cache.key_centres) {
        quantized::quantize_frame(at(args.k, b), at(args.v, b), first, cache.frame_tokens,
                                  {cache.k_cache, cache.v_cache, *cache.key_centres}, b, slot);
      } else {
        copy_frame(at(args.k, b), first, at(cache.k_cache, b, slot));
        copy_frame(at(args.v, b), first, at(cache.v_cache, b, slot));
      }
      if (cache.stamps) {
        ++element<std::int64_t>(at(*cache.stamps, b, slot));
      }
    }
    if (placement.appends) {
      seen += frames;
      element<std::int32_t>(at(cache.cache_frames, b)) = placement.window.held(seen);
      for (std::int64_t i = 0; i < placement.window.capacity; ++i) {
        element<std::int32_t>(at(cache.frame_table, b, i)) = placement.window.slot_at(i, seen);
      }
    }
  }
}

/// On the CPU, api.cpp has already rejected any overwritten frame, so the counts are only copied.
void check_frames_on_cpu(const FrameCheckArgs& args) {
  const auto check = FrameCheck::of(args);
  for (std::int64_t b = 0; b < args.frame_table.shape[0]; ++b) {
    check.store_count(b, false);
  }
}

void hash_frames_on_cpu(const FrameChecksumArgs& args) {
  const auto frames = ReadFrames::of(args);
  for (std::int64_t b = 0; b < args.checksums.shape[0]; ++b) {
    for (std::int64_t position = 0; position < args.checksums.shape[1]; ++position) {
      const int slot = frames.slot(b, position);
      for (std::int64_t t = 0; t < args.checksums.shape[2]; ++t) {
        element<std::uint64_t>(at(args.checksums, b, position, t)) =
            slot == kNoSlot ? 0
                            : checksum(at(args.k_cache, b, slot, t), at(args.v_cache, b, slot, t));
      }
    }
  }
}

}  // namespace longwave::frame_cache
