#include "runtime/checks.h"

#include "quantized/format.h"
#include "quantized/pools.h"
#include "runtime/head_checks.h"

namespace longwave::quantized {

void check_sizes(std::int64_t frame_tokens, std::int64_t head_dim) {
  if (frame_tokens < 1 || frame_tokens > kMostFrameTokens) {
    reject("frame_tokens", "1 to 2^22 tokens in a quantized frame", frame_tokens);
  }
  if (head_dim < kHeadDimStep || head_dim > kMaxHeadDim || head_dim % kHeadDimStep != 0) {
    reject("head_dim", concat("a multiple of ", kHeadDimStep, " up to ", kMaxHeadDim), head_dim);
  }
}

template <class Void>
void check_pools(const BasicPools<Void>& pools, std::int64_t frame_tokens) {
  const Argument centres("key_centres", pools.centres);
  centres.has_shape("(B, C, NH, D)", {kAny, kAny, kAny, kAny});
  check_heads("key_centres", pools.centres);
  const auto [batch, slots, heads, head_dim, unused] = pools.centres.shape;
  check_sizes(frame_tokens, head_dim);
  const Format format(frame_tokens, head_dim);
  Argument("k_cache", pools.keys)
      .has_dtype(DType::kUInt8)
      .has_shape("(B, C, NH, key bytes)", {batch, slots, heads, format.key_bytes()})
      .is_on_device_of(centres);
  Argument("v_cache", pools.values)
      .has_dtype(DType::kUInt8)
      .has_shape("(B, C, NH, value bytes)", {batch, slots, heads, format.value_bytes()})
      .is_on_device_of(centres);
  if (!is_empty(pools.centres) &&
      !(has_aligned_rows(pools.keys) && has_aligned_rows(pools.values) &&
        has_aligned_rows(pools.centres))) {
    reject("k_cache, v_cache and key_centres", "dense rows aligned to 16 bytes", "other strides");
  }
}

template void check_pools(const Pools& pools, std::int64_t frame_tokens);
template void check_pools(const MutablePools& pools, std::int64_t frame_tokens);

}  // namespace longwave::quantized
