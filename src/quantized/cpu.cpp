// The definition of the 8-bit format's contents. quantize.cuh does the same on a GPU.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/elements.h"
#include "cpu/math.h"
#include "quantized/format.h"
#include "quantized/pools.h"

namespace longwave::quantized {
namespace {

/// The larger of a magnitude and that of `x`, or NaN if either is.
float larger(float magnitude, float x) {
  return std::isnan(x) ? x : std::max(magnitude, std::abs(x));
}

std::int8_t code_of(float x, float scale) {
  constexpr float kLargest = kLargestCode;
  const float code = std::nearbyint(x / scale);
  return static_cast<std::int8_t>(std::isnan(code) ? 0 : std::clamp(code, -kLargest, kLargest));
}

void store_scale(std::int8_t* to, float scale) { std::memcpy(to, &scale, sizeof(scale)); }

float load_scale(const void* from) {
  float scale = 0;
  std::memcpy(&scale, from, sizeof(scale));
  return scale;
}

Matrix load_head(const Format& format, const TensorView& chunk, std::int64_t first,
                 std::int64_t head) {
  Matrix rows(format.tokens, format.head_dim);
  for (int token = 0; token < format.tokens; ++token) {
    load_row(at(chunk, first + token, head), rows[token]);
  }
  return rows;
}

/// Stores the centre, and subtracts it as it is stored: rounded.
void centre_keys(const Format& format, Matrix& keys, const MutableTensorView& centre) {
  Vector mean(format.head_dim);
  for (int sample = 0; sample < format.samples(); ++sample) {
    add_scaled(mean, 1.0F / format.samples(), keys[format.sampled_token(sample)]);
  }
  store_row(centre, mean);
  load_row(centre, mean);
  for (int token = 0; token < format.tokens; ++token) {
    add_scaled(keys[token], -1, mean);
  }
}

void quantize_keys(const Format& format, const Matrix& keys, int tile, std::int8_t* to) {
  const int first = tile * format.tile_tokens;
  const int count = format.tokens_of(tile);
  std::array<float, kKeyGroups> largest{};
  float of_tile = 0;
  for (int token = first; token < first + count; ++token) {
    for (const float x : keys[token]) {
      largest[key_group(token)] = larger(largest[key_group(token)], x);
      of_tile = larger(of_tile, x);
    }
  }
  for (int group = 0; group < kKeyGroups; ++group) {
    store_scale(to + format.key_scale(tile, group),
                key_scale_of(largest[group], of_tile, 2 * group < count));
  }
  for (int token = first; token < first + count; ++token) {
    const float scale = load_scale(to + format.key_scale(tile, key_group(token)));
    for (int channel = 0; channel < format.head_dim; ++channel) {
      to[format.key(token, channel)] = code_of(keys[token][channel], scale);
    }
  }
}

void quantize_values(const Format& format, const Matrix& values, int tile, std::int8_t* to) {
  const int first = tile * format.tile_tokens;
  const int end = first + format.tokens_of(tile);
  for (int channel = 0; channel < format.head_dim; ++channel) {
    float largest = 0;
    for (int token = first; token < end; ++token) {
      largest = larger(largest, values[token][channel]);
    }
    const float scale = scale_of(largest);
    store_scale(to + format.value_scale(tile, channel), scale);
    for (int token = first; token < end; ++token) {
      to[format.value(token, channel)] =
          static_cast<std::int8_t>(code_of(values[token][channel], scale) + kValueZero);
    }
  }
}

}  // namespace

void quantize_frame(const TensorView& k, const TensorView& v, std::int64_t first,
                    std::int64_t frame_tokens, const MutablePools& pools, std::int64_t request,
                    std::int64_t slot) {
  const Format format(frame_tokens, k.shape[2]);
#pragma omp parallel for
  for (std::int64_t head = 0; head < k.shape[1]; ++head) {
    auto* key_bytes = static_cast<std::int8_t*>(at(pools.keys, request, slot, head).data);
    auto* value_bytes = static_cast<std::int8_t*>(at(pools.values, request, slot, head).data);
    std::fill_n(key_bytes, format.key_bytes(), 0);
    std::fill_n(value_bytes, format.value_bytes(), 0);
    Matrix keys = load_head(format, k, first, head);
    const Matrix values = load_head(format, v, first, head);
    centre_keys(format, keys, at(pools.centres, request, slot, head));
    for (int tile = 0; tile < format.tiles(); ++tile) {
      quantize_keys(format, keys, tile, key_bytes);
      quantize_values(format, values, tile, value_bytes);
    }
  }
}

void dequantize_head(const Pools& pools, std::int64_t request, std::int64_t slot, std::int64_t head,
                     const MutableTensorView& k, const MutableTensorView& v) {
  const Format format(k.shape[0], k.shape[1]);
  const auto* keys = static_cast<const std::int8_t*>(at(pools.keys, request, slot, head).data);
  const auto* values = static_cast<const std::uint8_t*>(at(pools.values, request, slot, head).data);
  const Vector centre = vector_of(at(pools.centres, request, slot, head));
  Vector key(format.head_dim), value(format.head_dim);
  for (int token = 0; token < format.tokens; ++token) {
    const int tile = token / format.tile_tokens;
    const float key_scale = load_scale(keys + format.key_scale(tile, key_group(token)));
    for (int channel = 0; channel < format.head_dim; ++channel) {
      key[channel] = centre[channel] + key_scale * keys[format.key(token, channel)];
      value[channel] = load_scale(values + format.value_scale(tile, channel)) *
                       (values[format.value(token, channel)] - kValueZero);
    }
    store_row(at(k, token), key);
    store_row(at(v, token), value);
  }
}

}  // namespace longwave::quantized
