#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/cpu_math.h"
#include "runtime/elements.h"
#include "video/backends.h"

namespace longwave::video {
namespace {

/// A cached frame or the new chunk: (tokens, NH, D) keys and values, and a bias on their logits.
struct Segment {
  TensorView keys;
  TensorView values;
  float bias;
};

std::vector<Segment> visible_segments(const VideoAttentionArgs& args, std::int64_t b) {
  const bool shared_pool = args.k_cache.rank == 4;
  const TensorView key_pool = shared_pool ? args.k_cache : at(args.k_cache, b);
  const TensorView value_pool = shared_pool ? args.v_cache : at(args.v_cache, b);

  std::vector<Segment> segments;
  for (std::int32_t frame = 0; frame < element<std::int32_t>(at(args.cache_frames, b)); ++frame) {
    const std::int32_t slot = element<std::int32_t>(at(args.frame_table, b, frame));
    const float bias = args.frame_bias ? load(at(*args.frame_bias, b, frame)) : 0;
    if (bias != -INFINITY) {
      segments.push_back({at(key_pool, slot), at(value_pool, slot), bias});
    }
  }
  segments.push_back({at(args.k_new, b), at(args.v_new, b), 0});
  return segments;
}

void run_head(const VideoAttentionArgs& args, std::int64_t b, std::int64_t head,
              const std::vector<Segment>& segments) {
  const std::int64_t head_dim = args.q.shape[3];
  Vector biases;
  for (const Segment& segment : segments) {
    biases.insert(biases.end(), segment.keys.shape[0], segment.bias);
  }
  const std::int64_t length = std::ssize(biases);

  Matrix keys(length, head_dim), values(length, head_dim);
  for (std::int64_t row = 0; const Segment& segment : segments) {
    for (std::int64_t t = 0; t < segment.keys.shape[0]; ++t, ++row) {
      load_row(at(segment.keys, t, head), keys[row]);
      load_row(at(segment.values, t, head), values[row]);
    }
  }

#pragma omp parallel for
  for (std::int64_t t = 0; t < args.q.shape[1]; ++t) {
    Vector q(head_dim), o(head_dim), logits = biases;
    load_row(at(args.q, b, t, head), q);
    for (std::int64_t j = 0; j < length; ++j) {
      logits[j] += *args.scale * dot(q, keys[j]);
    }

    const float largest = std::ranges::max(logits);
    float total = 0;
    for (std::int64_t j = 0; j < length; ++j) {
      const float weight = std::exp(logits[j] - largest);
      add_scaled(o, weight, values[j]);
      total += weight;
    }
    multiply(o, 1 / total);

    store_row(at(args.o, b, t, head), o);
    if (args.lse) {
      store(at(*args.lse, b, head, t), largest + std::log(total));
    }
  }
}

}  // namespace

void run_on_cpu(const VideoAttentionArgs& args) {
  for (std::int64_t b = 0; b < args.q.shape[0]; ++b) {
    const std::vector<Segment> segments = visible_segments(args, b);
    for (std::int64_t head = 0; head < args.q.shape[2]; ++head) {
      run_head(args, b, head, segments);
    }
  }
}

}  // namespace longwave::video
