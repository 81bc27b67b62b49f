// With the logits s = scale q k^T + bias and the weights p = exp(s - lse), the output is o = p v.
// Its gradients are
//
//     d_s = p * (d_o v^T - (d_o . o - d_lse))
//     d_q = scale d_s k        d_k = scale d_s^T q        d_v = p^T d_o

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/elements.h"
#include "cpu/math.h"
#include "video/dispatch.h"

namespace longwave::video {
namespace {

/// The slots (NSLOT, S, NH, D) of request `b`.
template <class Void>
BasicTensorView<Void> pool_of(const BasicTensorView<Void>& cache, std::int64_t b) {
  return cache.rank == 4 ? cache : at(cache, b);
}

/// These two copy one head of a tensor (T, NH, D) to or from the rows of a matrix from `first` on.
void load_tokens(const TensorView& tokens, std::int64_t head, Matrix& rows, std::int64_t first) {
  for (std::int64_t t = 0; t < tokens.shape[0]; ++t) {
    load_row(at(tokens, t, head), rows[first + t]);
  }
}

void store_tokens(const MutableTensorView& tokens, std::int64_t head, const Matrix& rows,
                  std::int64_t first) {
  for (std::int64_t t = 0; t < tokens.shape[0]; ++t) {
    store_row(at(tokens, t, head), rows[first + t]);
  }
}

/// What a request attends to: the tokens of its frames that are not hidden, then those of its
/// chunk.
struct Visible {
  std::vector<std::int32_t> slots;  ///< of the frames
  Vector biases;                    ///< of the tokens

  template <class Args>
  Visible(const Args& args, std::int64_t b) {
    for (int frame = 0; frame < element<std::int32_t>(at(args.cache_frames, b)); ++frame) {
      const float bias = args.frame_bias ? load(at(*args.frame_bias, b, frame)) : 0;
      if (bias != -INFINITY) {
        slots.push_back(element<std::int32_t>(at(args.frame_table, b, frame)));
        biases.insert(biases.end(), args.frame_tokens, bias);
      }
    }
    biases.insert(biases.end(), args.q.shape[1], 0);
  }

  /// The keys or the values of the visible tokens, one row per token.
  [[nodiscard]] Matrix gather(const TensorView& cache, const TensorView& chunk, std::int64_t b,
                              std::int64_t head) const {
    const TensorView pool = pool_of(cache, b);
    Matrix rows(std::ssize(biases), chunk.shape[3]);
    std::int64_t first = 0;
    for (const std::int32_t slot : slots) {
      load_tokens(at(pool, slot), head, rows, first);
      first += pool.shape[1];
    }
    load_tokens(at(chunk, b), head, rows, first);
    return rows;
  }
};

void run_head(const VideoAttentionArgs& args, std::int64_t b, std::int64_t head,
              const Visible& visible) {
  const std::int64_t head_dim = args.q.shape[3];
  const std::int64_t length = std::ssize(visible.biases);
  const Matrix keys = visible.gather(args.k_cache, args.k_new, b, head);
  const Matrix values = visible.gather(args.v_cache, args.v_new, b, head);

#pragma omp parallel for
  for (std::int64_t t = 0; t < args.q.shape[1]; ++t) {
    Vector q(head_dim), o(head_dim), logits = visible.biases;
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

/// Stores d_q, and returns the gradients of the visible keys and values. One thread sums each row.
std::pair<Matrix, Matrix> differentiate_head(const VideoAttentionBackwardArgs& args, std::int64_t b,
                                             std::int64_t head, const Visible& visible) {
  const std::int64_t queries = args.q.shape[1];
  const std::int64_t head_dim = args.q.shape[3];
  const std::int64_t length = std::ssize(visible.biases);
  const Matrix keys = visible.gather(args.k_cache, args.k_new, b, head);
  const Matrix values = visible.gather(args.v_cache, args.v_new, b, head);

  Matrix q(queries, head_dim), d_o(queries, head_dim);
  load_tokens(at(args.q, b), head, q, 0);
  load_tokens(at(args.d_o, b), head, d_o, 0);
  Vector o(head_dim), lse(queries), delta(queries);
  for (std::int64_t t = 0; t < queries; ++t) {
    load_row(at(args.o, b, t, head), o);
    lse[t] = load(at(args.lse, b, head, t));
    delta[t] = dot(d_o[t], o) - (args.d_lse ? load(at(*args.d_lse, b, head, t)) : 0);
  }
  const auto weight_of = [&](std::int64_t t, std::int64_t j) {
    return std::exp(visible.biases[j] + *args.scale * dot(q[t], keys[j]) - lse[t]);
  };
  const auto d_score = [&](std::int64_t t, std::int64_t j, float weight) {
    return *args.scale * weight * (dot(d_o[t], values[j]) - delta[t]);
  };

#pragma omp parallel for
  for (std::int64_t t = 0; t < queries; ++t) {
    Vector d_q(head_dim);
    for (std::int64_t j = 0; j < length; ++j) {
      add_scaled(d_q, d_score(t, j, weight_of(t, j)), keys[j]);
    }
    store_row(at(args.d_q, b, t, head), d_q);
  }

  Matrix d_keys(length, head_dim), d_values(length, head_dim);
#pragma omp parallel for
  for (std::int64_t j = 0; j < length; ++j) {
    for (std::int64_t t = 0; t < queries; ++t) {
      const float weight = weight_of(t, j);
      add_scaled(d_keys[j], d_score(t, j, weight), q[t]);
      add_scaled(d_values[j], weight, d_o[t]);
    }
  }
  return {std::move(d_keys), std::move(d_values)};
}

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
      const auto [d_keys, d_values] = differentiate_head(args, b, head, visible);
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
    const Visible visible(args, b);
    for (std::int64_t head = 0; head < args.q.shape[2]; ++head) {
      run_head(args, b, head, visible);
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
