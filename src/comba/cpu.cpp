#include <algorithm>
#include <cmath>

#include "comba/backends.h"
#include "runtime/cpu_math.h"
#include "runtime/elements.h"

namespace longwave::comba {
namespace {

void run_head(const CombaArgs& args, std::int64_t b, std::int64_t head) {
  const std::int64_t key_dim = args.q.shape[3];
  const std::int64_t value_dim = args.v.shape[3];
  const std::int64_t key_head = head / (args.v.shape[2] / args.q.shape[2]);

  Matrix state(key_dim, value_dim);
  Vector q(key_dim), k(key_dim), p(key_dim), u(value_dim), o(value_dim);
  for (std::int64_t t = 0; t < args.q.shape[1]; ++t) {
    load_row(at(args.q, b, t, key_head), q);
    load_row(at(args.k, b, t, key_head), k);
    load_row(at(args.p.value_or(args.k), b, t, key_head), p);
    const float decay = std::exp(load(at(args.g, b, t, head)));

    // S = exp(g) S, then u = beta (v - S^T p)
    load_row(at(args.v, b, t, head), u);
    for (std::int64_t i = 0; i < key_dim; ++i) {
      multiply(state[i], decay);
      add_scaled(u, -p[i], state[i]);
    }
    multiply(u, load(at(args.beta, b, t, head)));

    // S += k u^T, then o = S^T (scale q)
    std::ranges::fill(o, 0);
    for (std::int64_t i = 0; i < key_dim; ++i) {
      add_scaled(state[i], k[i], u);
      add_scaled(o, *args.scale * q[i], state[i]);
    }
    store_row(at(args.o, b, t, head), o);
  }
}

}  // namespace

void run_on_cpu(const CombaArgs& args) {
#pragma omp parallel for collapse(2)
  for (std::int64_t b = 0; b < args.v.shape[0]; ++b) {
    for (std::int64_t head = 0; head < args.v.shape[2]; ++head) {
      run_head(args, b, head);
    }
  }
}

}  // namespace longwave::comba
