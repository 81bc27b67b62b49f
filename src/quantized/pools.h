// The three tensors that hold 8-bit frames.
#pragma once

#include <cstdint>

#include "longwave/tensor.h"

namespace longwave::quantized {

template <class Void>
struct BasicPools {
  BasicTensorView<Void> keys;     ///< (B, slots, NH, Format::key_bytes()) uint8
  BasicTensorView<Void> values;   ///< (B, slots, NH, Format::value_bytes()) uint8
  BasicTensorView<Void> centres;  ///< (B, slots, NH, D), in the dtype of the frames
};

using Pools = BasicPools<const void>;
using MutablePools = BasicPools<void>;

/// Rejects sizes that the format cannot hold.
void check_sizes(std::int64_t frame_tokens, std::int64_t head_dim);

/// By the names of the public arguments: k_cache, v_cache and key_centres.
template <class Void>
void check_pools(const BasicPools<Void>& pools, std::int64_t frame_tokens);

/// On the CPU: stores the frame of `k` and `v` (T, NH, D) that starts at token `first`.
void quantize_frame(const TensorView& k, const TensorView& v, std::int64_t first,
                    std::int64_t frame_tokens, const MutablePools& pools, std::int64_t request,
                    std::int64_t slot);

/// On the CPU: one head of a stored frame, into `k` and `v` (S, D).
void dequantize_head(const Pools& pools, std::int64_t request, std::int64_t slot, std::int64_t head,
                     const MutableTensorView& k, const MutableTensorView& v);

}  // namespace longwave::quantized
