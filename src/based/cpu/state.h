#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "based/dispatch.h"
#include "cpu/elements.h"
#include "cpu/math.h"

// The CPU's two forms of state over pairs (x, y). Keys x and queries z begin with a 1, so that
// z . x = 1 + s and the weight is w = (1 + (z . x)^2) / 2. Both have:
//
//     add(x, y)
//     read(z)           the sum of w y over the pairs
//     gradient(z, g)    of g . read(z), by the elements of z after its 1
namespace longwave::based {

/// Every pair so far: the definition, quadratic in the number of tokens.
class KvCache {
 public:
  void add(const Vector& x, const Vector& y) { pairs_.emplace_back(x, y); }

  [[nodiscard]] Vector read(const Vector& z) const {
    Vector sum(pairs_.back().second.size());
    for (const auto& [x, y] : pairs_) {
      const float product = dot(z, x);
      add_scaled(sum, (1 + product * product) / 2, y);
    }
    return sum;
  }

  [[nodiscard]] Vector gradient(const Vector& z, const Vector& g) const {
    Vector d_z(z.size());
    for (const auto& [x, y] : pairs_) {
      add_scaled(d_z, dot(z, x) * dot(g, y), x);
    }
    return {d_z.begin() + 1, d_z.end()};
  }

 private:
  std::vector<std::pair<Vector, Vector>> pairs_;
};

/// The sums of x_a x_b y, which give the same in linear time: w is the sum of z_a z_b x_a x_b over
/// a <= b, with the terms a = b > 0 halved.
class Moments {
 public:
  /// The factor 1/2 belongs to the queries' features: it applies when they read a state, and when
  /// they are added to a state's gradient.
  enum class Of : std::uint8_t { kKeys, kQueries };

  Moments(Of side, int key_dim, std::int64_t columns)
      : added_square_(side == Of::kQueries ? 0.5F : 1),
        read_square_(side == Of::kQueries ? 1 : 0.5F),
        key_dim_(key_dim),
        sums_(state_rows(key_dim), columns) {}

  void load(const TensorView& state) {
    for (int row = 0; row < state_rows(key_dim_); ++row) {
      load_row(at(state, row), sums_[row]);
    }
  }

  void store(const MutableTensorView& state) const {
    for (int row = 0; row < state_rows(key_dim_); ++row) {
      store_row(at(state, row), sums_[row]);
    }
  }

  void add(const Vector& x, const Vector& y) {
    for_each_term(added_square_, [&](int a, int b, int row, float factor) {
      add_scaled(sums_[row], factor * x[a] * x[b], y);
    });
  }

  [[nodiscard]] Vector read(const Vector& z) const {
    Vector sum(sums_[0].size());
    for_each_term(read_square_, [&](int a, int b, int row, float factor) {
      add_scaled(sum, factor * z[a] * z[b], sums_[row]);
    });
    return sum;
  }

  [[nodiscard]] Vector gradient(const Vector& z, const Vector& g) const {
    Vector d_z(z.size());
    for_each_term(read_square_, [&](int a, int b, int row, float factor) {
      const float d_product = factor * dot(g, sums_[row]);
      d_z[a] += d_product * z[b];
      d_z[b] += d_product * z[a];
    });
    return {d_z.begin() + 1, d_z.end()};
  }

 private:
  template <class Visit>
  void for_each_term(float square_factor, Visit visit) const {
    for (int a = 0; a <= key_dim_; ++a) {
      for (int b = a; b <= key_dim_; ++b) {
        visit(a, b, state_row(key_dim_, a, b), a == b && a > 0 ? square_factor : 1);
      }
    }
  }

  float added_square_;
  float read_square_;
  int key_dim_;
  Matrix sums_;
};

}  // namespace longwave::based
