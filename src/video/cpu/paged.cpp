// Attention through a frame table.

#include <cmath>
#include <deque>
#include <optional>
#include <vector>

#include "cpu/elements.h"
#include "quantized/pools.h"
#include "video/cpu/head.h"
#include "video/dispatch.h"

namespace longwave::video {
namespace {

/// The slots (NSLOT, S, NH, D) of request `b`.
template <class Void>
BasicTensorView<Void> pool_of(const BasicTensorView<Void>& cache, std::int64_t b) {
  return cache.rank == 4 ? cache : at(cache, b);
}

template <class View>
std::optional<View> of_request(const std::optional<View>& tensor, std::int64_t b) {
  return tensor ? std::optional(at(*tensor, b)) : std::nullopt;
}

/// Calls `visit(slot, bias)` for each of a request's frames that is not hidden.
template <class Args, class Visit>
void for_each_visible(const Args& args, std::int64_t b, Visit visit) {
  for (int frame = 0; frame < element<std::int32_t>(at(args.cache_frames, b)); ++frame) {
    const float bias = args.frame_bias ? load(at(*args.frame_bias, b, frame)) : 0;
    if (bias != -INFINITY) {
      visit(element<std::int32_t>(at(args.frame_table, b, frame)), bias);
    }
  }
}

/// What a request attends to: those frames, then its chunk.
struct Visible {
  std::vector<std::int32_t> slots;  ///< of the frames
  std::vector<KeySource> sources;

  template <class Args>
  Visible(const Args& args, std::int64_t b) {
    for_each_visible(args, b, [&](std::int32_t slot, float bias) {
      slots.push_back(slot);
      sources.push_back(
          {at(pool_of(args.k_cache, b), slot), at(pool_of(args.v_cache, b), slot), bias});
    });
    sources.push_back({at(args.k_new, b), at(args.v_new, b)});
  }
};

/// The same for one head of 8-bit frames, in fp32. The chunk stays as it is.
class Dequantized {
 public:
  std::vector<KeySource> sources;

  Dequantized(const VideoAttentionArgs& args, std::int64_t b, std::int64_t head) {
    for_each_visible(args, b, [&](std::int32_t slot, float bias) {
      const MutableTensorView k = new_frame(args), v = new_frame(args);
      quantized::dequantize_head({args.k_cache, args.v_cache, *args.key_centres}, b, slot, head, k,
                                 v);
      sources.push_back({for_every_head(k, args), for_every_head(v, args), bias});
    });
    sources.push_back({at(args.k_new, b), at(args.v_new, b)});
  }

 private:
  /// (S, D)
  MutableTensorView new_frame(const VideoAttentionArgs& args) {
    Vector& frame = frames_.emplace_back(args.frame_tokens * args.q.shape[3]);
    return MutableTensorView::dense(frame.data(), DType::kFloat32, kCpu,
                                    {args.frame_tokens, args.q.shape[3]});
  }

  static TensorView for_every_head(TensorView frame, const VideoAttentionArgs& args) {
    frame.rank = 3;
    frame.shape = {frame.shape[0], args.q.shape[2], frame.shape[1]};
    frame.strides = {frame.strides[0], 0, 1};
    return frame;
  }

  std::deque<Vector> frames_;
};

/// One head of a pool's gradient, summed in fp32 over the uses of each slot. It does nothing for a
/// cache whose gradient is not asked for.
class PoolGradient {
 public:
  PoolGradient(const std::optional<MutableTensorView>& d_cache, std::int64_t first_request)
      : pool_(d_cache ? pool_of(*d_cache, first_request) : MutableTensorView{}),
        sums_(pool_.shape[0] * pool_.shape[1], pool_.shape[3]) {}

  void add(const Visible& visible, const Matrix& rows) {
    const std::int64_t frame_tokens = pool_.shape[1];
    for (std::int64_t row = 0; const std::int32_t slot : visible.slots) {
      for (std::int64_t t = 0; t < frame_tokens; ++t) {
        add_scaled(sums_[slot * frame_tokens + t], 1, rows[row++]);
      }
    }
  }

  void store(std::int64_t head) const {
    for (std::int64_t slot = 0; slot < pool_.shape[0]; ++slot) {
      store_tokens(at(pool_, slot), head, sums_, slot * pool_.shape[1]);
    }
  }

 private:
  MutableTensorView pool_;
  Matrix sums_;
};

/// The backward pass of requests [first, end), which are all the users of one pool.
void differentiate_pool(const VideoAttentionBackwardArgs& args, std::int64_t first,
                        std::int64_t end) {
  for (std::int64_t head = 0; head < args.q.shape[2]; ++head) {
    PoolGradient d_k_pool(args.d_k_cache, first), d_v_pool(args.d_v_cache, first);
    for (std::int64_t b = first; b < end; ++b) {
      const Visible visible(args, b);
      const auto [d_keys, d_values] =
          differentiate({at(args.q, b), at(args.o, b), at(args.lse, b), at(args.d_o, b),
                         of_request(args.d_lse, b), at(args.d_q, b), *args.scale},
                        visible.sources, head);
      const std::int64_t cached = std::ssize(visible.slots) * args.frame_tokens;
      store_tokens(at(args.d_k_new, b), head, d_keys, cached);
      store_tokens(at(args.d_v_new, b), head, d_values, cached);
      d_k_pool.add(visible, d_keys);
      d_v_pool.add(visible, d_values);
    }
    d_k_pool.store(head);
    d_v_pool.store(head);
  }
}

}  // namespace

void run_on_cpu(const VideoAttentionArgs& args) {
  for (std::int64_t b = 0; b < args.q.shape[0]; ++b) {
    const ChunkForward chunk{at(args.q, b), at(args.o, b), of_request(args.lse, b), *args.scale};
    for (std::int64_t head = 0; head < args.q.shape[2]; ++head) {
      if (args.key_centres) {
        attend(chunk, Dequantized(args, b, head).sources, head);
      } else {
        attend(chunk, Visible(args, b).sources, head);
      }
    }
  }
}

void backward_on_cpu(const VideoAttentionBackwardArgs& args) {
  const std::int64_t batch = args.q.shape[0];
  if (args.k_cache.rank == 4) {
    differentiate_pool(args, 0, batch);
    return;
  }
  for (std::int64_t b = 0; b < batch; ++b) {
    differentiate_pool(args, b, b + 1);
  }
}

}  // namespace longwave::video
