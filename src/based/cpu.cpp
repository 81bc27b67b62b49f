#include <algorithm>

#include "based/backends.h"
#include "runtime/cpu_math.h"
#include "runtime/elements.h"

// Each value gets one more column that holds 1, so that the weighted sum of the values ends in the
// sum of the weights.
namespace longwave::based {
namespace {

constexpr std::int64_t kMaxKeyDimForMoments = 32;
constexpr float kEpsilon = 1e-6F;

/// Every key and value so far: the definition, quadratic in the number of tokens.
class History {
 public:
  History(std::int64_t tokens, std::int64_t key_dim, std::int64_t columns)
      : keys_(tokens, key_dim), values_(tokens, columns) {}

  void add(const Vector& k, const Vector& v) {
    std::ranges::copy(k, keys_[count_].begin());
    std::ranges::copy(v, values_[count_].begin());
    ++count_;
  }

  void attend(const Vector& q, Vector& sum) const {
    for (std::int64_t j = 0; j < count_; ++j) {
      const float s = dot(q, keys_[j]);
      add_scaled(sum, 1 + s + s * s / 2, values_[j]);
    }
  }

 private:
  Matrix keys_;
  Matrix values_;
  std::int64_t count_ = 0;
};

/// The sums of v, k_i v and k_i k_j v, which give the same result in linear time, because
/// 1 + s + s^2 / 2 = 1 + sum of q_i k_i + sum of q_i q_j k_i k_j / 2.
class Moments {
 public:
  Moments(std::int64_t key_dim, std::int64_t columns)
      : key_dim_(key_dim),
        zeroth_(columns),
        first_(key_dim, columns),
        second_(key_dim * key_dim, columns) {}

  void add(const Vector& k, const Vector& v) {
    add_scaled(zeroth_, 1, v);
    for (std::int64_t i = 0; i < key_dim_; ++i) {
      add_scaled(first_[i], k[i], v);
      for (std::int64_t j = 0; j < key_dim_; ++j) {
        add_scaled(second_[i * key_dim_ + j], k[i] * k[j], v);
      }
    }
  }

  void attend(const Vector& q, Vector& sum) const {
    add_scaled(sum, 1, zeroth_);
    for (std::int64_t i = 0; i < key_dim_; ++i) {
      add_scaled(sum, q[i], first_[i]);
      for (std::int64_t j = 0; j < key_dim_; ++j) {
        add_scaled(sum, q[i] * q[j] / 2, second_[i * key_dim_ + j]);
      }
    }
  }

 private:
  std::int64_t key_dim_;
  Vector zeroth_;
  Matrix first_;
  Matrix second_;
};

template <class Past>
void run_head(const BasedArgs& args, std::int64_t b, std::int64_t head, Past past) {
  const std::int64_t key_dim = args.q.shape[3];
  const std::int64_t columns = args.v.shape[3] + 1;

  Vector q(key_dim), k(key_dim), v(columns, 1), sum(columns);
  for (std::int64_t t = 0; t < args.q.shape[1]; ++t) {
    load_row(at(args.q, b, t, head), q);
    load_row(at(args.k, b, t, head), k);
    load_row(at(args.v, b, t, head), v);
    multiply(q, *args.scale);

    past.add(k, v);
    std::ranges::fill(sum, 0);
    past.attend(q, sum);
    if (args.use_norm) {
      multiply(sum, 1 / (sum.back() + kEpsilon));
    }
    store_row(at(args.o, b, t, head), sum);
  }
}

}  // namespace

void run_on_cpu(const BasedArgs& args) {
  const std::int64_t tokens = args.q.shape[1];
  const std::int64_t key_dim = args.q.shape[3];
  const std::int64_t columns = args.v.shape[3] + 1;
#pragma omp parallel for collapse(2)
  for (std::int64_t b = 0; b < args.q.shape[0]; ++b) {
    for (std::int64_t head = 0; head < args.q.shape[2]; ++head) {
      if (key_dim <= kMaxKeyDimForMoments) {
        run_head(args, b, head, Moments(key_dim, columns));
      } else {
        run_head(args, b, head, History(tokens, key_dim, columns));
      }
    }
  }
}

}  // namespace longwave::based
