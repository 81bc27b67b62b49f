// One step of the recurrence, as both passes of the CPU back end take it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "comba/dispatch.h"
#include "cpu/elements.h"
#include "cpu/math.h"

namespace longwave::comba {

inline float l2norm_factor(const Vector& x) { return 1 / std::sqrt(dot(x, x) + kL2NormEpsilon); }

/// A token's gates, and their derivatives by the numbers that the call holds.
struct ActivatedGates {
  float log_gate, beta;
  float log_gate_slope = 1, beta_slope = 1;

  template <class Args>
  ActivatedGates(const Args& args, int b, int t, std::int64_t head)
      : log_gate(load(at(args.g, b, t, head))), beta(load(at(args.beta, b, t, head))) {
    const CombaRawGates& raw = args.raw_gates;
    if (raw.a_log) {
      const float rate = std::exp(load(at(*raw.a_log, head)));
      const float x = log_gate + (raw.dt_bias ? load(at(*raw.dt_bias, head)) : 0);
      log_gate = -rate * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
      log_gate_slope = -rate * sigmoid(x);
    }
    if (raw.beta_max) {
      beta_slope = *raw.beta_max * sigmoid(beta) * sigmoid(-beta);
      beta = *raw.beta_max * sigmoid(beta);
    }
  }
};

/// One token of one value head, after l2norm.
struct Token {
  Vector q, k, p, v;
  ActivatedGates gates;
  float beta;
  float decay;
  float read_decay;  ///< of the state that p reads

  template <class Args>
  Token(const Args& args, int b, int t, std::int64_t head)
      : v(vector_of(at(args.v, b, t, head))),
        gates(args, b, t, head),
        beta(gates.beta),
        decay(std::exp(gates.log_gate)),
        read_decay(args.read == CombaRead::kAfterDecay ? decay : 1) {
    const std::int64_t key_head = head / (args.v.shape[2] / args.q.shape[2]);
    q = vector_of(at(args.q, b, t, key_head));
    k = vector_of(at(args.k, b, t, key_head));
    p = vector_of(at(args.p.value_or(args.k), b, t, key_head));
    if (args.l2norm) {
      for (Vector* x : {&q, &k, &p}) {
        multiply(*x, l2norm_factor(*x));
      }
    }
  }

  /// v - S^T p, with S as it is after its decay or before.
  [[nodiscard]] Vector residual(const Matrix& state) const {
    Vector e = v;
    for (std::int64_t i = 0; i < std::ssize(p); ++i) {
      add_scaled(e, -read_decay * p[i], state[i]);
    }
    return e;
  }

  /// S = exp(g) S + k u^T, with u = beta times the residual.
  void advance(Matrix& state) const {
    Vector u = residual(state);
    multiply(u, beta);
    for (std::int64_t i = 0; i < std::ssize(k); ++i) {
      multiply(state[i], decay);
      add_scaled(state[i], k[i], u);
    }
  }
};

/// states[slot, head], or zero where there are no states.
template <class Args>
Matrix load_state(const Args& args, const std::optional<TensorView>& states, std::int64_t slot,
                  std::int64_t head) {
  Matrix state(args.q.shape[3], args.v.shape[3]);
  for (std::int64_t i = 0; states && i < states->shape[2]; ++i) {
    load_row(at(*states, slot, head, i), state[i]);
  }
  return state;
}

inline void store_state(const std::optional<MutableTensorView>& states, std::int64_t slot,
                        std::int64_t head, const Matrix& state) {
  for (std::int64_t i = 0; states && i < states->shape[2]; ++i) {
    store_row(at(*states, slot, head, i), state[i]);
  }
}

}  // namespace longwave::comba
