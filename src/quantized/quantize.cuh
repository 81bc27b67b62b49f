// Quantizes one tile of one head of a frame, its keys or its values, by one block. The tile stays
// in registers between finding its scales and applying them, so it is read once.
#pragma once

#include <cstdint>

#include "common/strided.h"
#include "device/fragment.cuh"
#include "device/int8.cuh"
#include "quantized/format.h"
#include "quantized/pools.h"
#include "runtime/gpu_call.h"

namespace longwave::quantized {

inline constexpr int kQuantizeThreads = 512;

/// What a kernel needs of the pools.
template <class Void>
struct StridedPools {
  BasicStrided<Void> keys, values, centres;

  template <class Other>
  explicit StridedPools(const BasicPools<Other>& pools)
      : keys(pools.keys), values(pools.values), centres(pools.centres) {}
};

/// A block's work.
struct TileIndex {
  int request;
  int frame;  ///< of the chunk
  int head;
  int tile;
};

/// Quantizes a chunk (B, CQ * S, NH, D) with aligned rows. The grid is (tiles, keys or values).
class Quantizer {
 public:
  Quantizer(const TensorView& k, const TensorView& v, std::int64_t frame_tokens,
            const MutablePools& pools)
      : format_(frame_tokens, k.shape[3]),
        k_(k),
        v_(v),
        pools_(pools),
        batch_(static_cast<unsigned>(k.shape[0])),
        frames_(static_cast<unsigned>(k.shape[1] / frame_tokens)),
        heads_(static_cast<unsigned>(k.shape[2])),
        sample_weight_(1.0F / static_cast<float>(format_.samples())),
        is_half_(k.dtype == DType::kFloat16) {}

  [[nodiscard]] LaunchShape shape(bool pdl) const {
    return {.grid = dim3(batch_ * frames_ * format_.tiles() * heads_, 2),
            .threads = kQuantizeThreads,
            .pdl = pdl};
  }

  /// Adjacent blocks take adjacent heads, which are adjacent in the chunk.
  [[nodiscard]] __device__ TileIndex index() const {
    const unsigned tile = blockIdx.x / heads_;
    const unsigned frame = tile / format_.tiles();
    return {static_cast<int>(frame / frames_), static_cast<int>(frame % frames_),
            static_cast<int>(blockIdx.x % heads_), static_cast<int>(tile % format_.tiles())};
  }

  __device__ __forceinline__ void run(const TileIndex& at, int slot) const {
    const auto run_as = [&]<class T> {
      blockIdx.y == 0 ? quantize_keys<T>(at, slot) : quantize_values<T>(at, slot);
    };
    is_half_ ? run_as.template operator()<Float16>() : run_as.template operator()<BFloat16>();
  }

 private:
  static constexpr int kMostChannels = 256;

  template <class T>
  [[nodiscard]] __device__ const T* frame_of(const Strided& chunk, const TileIndex& at) const {
    return chunk.at<T>(at.request, std::int64_t{at.frame} * format_.tokens, at.head);
  }

  /// Fills `centre` with the mean of the sampled keys, rounded to T. Every tile of a frame finds
  /// the same, as the order of the sum is fixed.
  template <class T>
  __device__ __forceinline__ void find_centre(const T* keys, float (&centre)[kMostChannels]) const {
    constexpr int kParts = kQuantizeThreads / (kMostChannels / 4);
    __shared__ float4 sums[kParts][kMostChannels / 4];
    const int channel = static_cast<int>(threadIdx.x % (kMostChannels / 4) * 4);
    const int part = static_cast<int>(threadIdx.x / (kMostChannels / 4));
    uint2 loaded[kCentreSamples / kParts] = {};
#pragma unroll
    for (int i = 0; i < kCentreSamples / kParts; ++i) {
      if (const int sample = i * kParts + part;
          sample < format_.samples() && channel < format_.head_dim) {
        loaded[i] = *reinterpret_cast<const uint2*>(
            keys + format_.sampled_token(sample) * k_.strides[1] + channel);
      }
    }
    const float weight = sample_weight_;
    float4 sum{};
#pragma unroll
    for (const uint2& four : loaded) {
      sum = {fmaf(weight, unpack<T>(four.x).x, sum.x), fmaf(weight, unpack<T>(four.x).y, sum.y),
             fmaf(weight, unpack<T>(four.y).x, sum.z), fmaf(weight, unpack<T>(four.y).y, sum.w)};
    }
    sums[part][channel / 4] = sum;
    __syncthreads();
    if (threadIdx.x < kMostChannels) {
      float mean = 0;
#pragma unroll
      for (const auto& of_part : sums) {
        mean += reinterpret_cast<const float*>(of_part)[threadIdx.x];
      }
      centre[threadIdx.x] = static_cast<T>(mean);
    }
    __syncthreads();
  }

  /// A thread takes 16 channels, a row of a core matrix, of up to four tokens of one group.
  template <class T>
  __device__ __forceinline__ void quantize_keys(const TileIndex& at, int slot) const {
    constexpr int kPasses = 4;
    __shared__ __align__(16) float centre[kMostChannels];
    __shared__ unsigned largest[kKeyGroups];
    const int thread = static_cast<int>(threadIdx.x);
    const int count = format_.tokens_of(at.tile);
    const int row_lanes = format_.head_dim <= kWideTileHeadDim ? 8 : 16;
    const int channel = (thread & (row_lanes - 1)) * kCoreBytes;
    const auto row = [&](int pass) { return (pass * kQuantizeThreads + thread) / row_lanes; };
    const int first = at.tile * format_.tile_tokens;
    const T* keys = frame_of<T>(k_, at);

    Sixteen<T> loaded[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      loaded[pass].load(keys + (first + row(pass)) * k_.strides[1] + channel,
                        row(pass) < count ? format_.head_dim - channel : 0);
    }
    if (thread < kKeyGroups) {
      largest[thread] = 0;
    }
    find_centre(keys, centre);
    if (at.tile == 0 && thread < format_.head_dim) {
      pools_.centres.at<T>(at.request, slot, at.head)[thread] = static_cast<T>(centre[thread]);
    }

    const auto centred = [&](int pass, int i) { return loaded[pass][i] - centre[channel + i]; };
    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < kPasses * kCoreBytes; ++i) {
      const int pass = i % kPasses;
      own = row(pass) < count ? max(own, magnitude_bits(centred(pass, i / kPasses))) : own;
    }
    // Half a warp has at most two tokens, which are in one group.
    own = __reduce_max_sync(lane_index() < 16 ? 0xffff : 0xffff0000, own);
    if (lane_index() % 16 == 0) {
      atomicMax(&largest[key_group(row(0))], own);
    }
    __syncthreads();

    const float of_tile =
        __uint_as_float(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
    const auto scale_of_group = [&](int group) {
      return key_scale_of(__uint_as_float(largest[group]), of_tile, 2 * group < count);
    };
    auto* to = pools_.keys.at<std::uint8_t>(at.request, slot, at.head);
    if (thread < kKeyGroups) {
      *reinterpret_cast<float*>(to + format_.key_scale(at.tile, thread)) = scale_of_group(thread);
    }
    const float inverse = 1 / scale_of_group(key_group(row(0)));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row(pass) < round_up(count, kCoreRows) && channel < format_.head_dim) {
        const uint4 codes = round_to_int8([&](int i) { return centred(pass, i); }, inverse);
        *reinterpret_cast<uint4*>(to + format_.key(first + row(pass), channel)) =
            row(pass) < count ? codes : uint4{};
      }
    }
  }

  /// A thread takes four channels of 16 tokens, which are four rows of a core matrix.
  template <class T>
  __device__ __forceinline__ void quantize_values(const TileIndex& at, int slot) const {
    __shared__ unsigned largest[4][kMostChannels / 4];
    const int thread = static_cast<int>(threadIdx.x);
    const int row_lanes = format_.head_dim <= kWideTileHeadDim ? 32 : 64;
    const int quad = thread & (row_lanes - 1);
    const int row = thread / row_lanes * kCoreBytes;
    const int tokens = 4 * quad < format_.head_dim ? format_.tokens_of(at.tile) - row : 0;
    const int first = at.tile * format_.tile_tokens + row;

    const T* from = frame_of<T>(v_, at) + first * v_.strides[1] + 4 * quad;
    uint2 loaded[kCoreBytes];
#pragma unroll
    for (int token = 0; token < kCoreBytes; ++token, from += v_.strides[1]) {
      loaded[lane_order(token)] = token < tokens ? *reinterpret_cast<const uint2*>(from) : uint2{};
    }
    const auto element = [&](int i, int channel) {
      return element_of<T>(channel < 2 ? loaded[i].x : loaded[i].y, channel % 2);
    };
    if (thread < kMostChannels) {
      largest[thread % 4][thread / 4] = 0;
    }
    __syncthreads();
    uint2 own{};
#pragma unroll
    for (const uint2& four : loaded) {
      own = {larger_magnitude_bits(own.x, four.x), larger_magnitude_bits(own.y, four.y)};
    }
#pragma unroll
    for (int channel = 0; channel < 4 && tokens > 0; ++channel) {
      atomicMax(&largest[channel][quad],
                magnitude_bits(element_of<T>(channel < 2 ? own.x : own.y, channel % 2)));
    }
    __syncthreads();

    auto* to = pools_.values.at<std::uint8_t>(at.request, slot, at.head);
#pragma unroll
    for (int channel = 0; channel < 4 && tokens > 0; ++channel) {
      const float scale = scale_of(__uint_as_float(largest[channel][quad]));
      if (row == 0) {
        *reinterpret_cast<float*>(to + format_.value_scale(at.tile, 4 * quad + channel)) = scale;
      }
      *reinterpret_cast<uint4*>(to + format_.value(first, 4 * quad + channel)) =
          round_to_int8<kValueZero>([&](int i) { return element(i, channel); }, 1 / scale);
    }
  }

  Format format_;
  Strided k_, v_;
  StridedPools<void> pools_;
  unsigned batch_, frames_, heads_;
  float sample_weight_;
  bool is_half_;
};

}  // namespace longwave::quantized
