// The recurrence in reverse. A token took S to S' = d S + k u^T, with d = exp(g), u = beta e and
// e = v - r S^T p, where r is d or 1. With D the gradient of S', which includes scale q d_o^T:
//
//     d_q = scale S' d_o      d_k = D u      d_u = D^T k      d_v = beta d_u      d_beta = d_u . e
//     d_p = -r S d_v          d_g = d <D, S>, plus p . d_p if r is d
//
// and the gradient of S is d D - r p d_v^T. A step cannot be undone, so S is recomputed.

#include <cmath>
#include <span>
#include <vector>

#include "comba/cpu/token.h"
#include "comba/dispatch.h"
#include "common/sequences.h"
#include "common/strided.h"
#include "cpu/elements.h"
#include "cpu/math.h"

namespace longwave::comba {
namespace {

/// The gradients of a sequence's q, k and p after l2norm, summed over a key head's value heads.
struct KeyGradients {
  Matrix q, k, p;
};

/// One sequence's share of the gradients of a head's A_log and dt_bias.
struct HeadGradients {
  double a_log = 0, dt_bias = 0;
};

/// Takes `d_state` from after token `t` of the span to before it, where the state was `state`.
void step_back(const CombaBackwardArgs& args, const Span& span, int t, std::int64_t head,
               const Matrix& state, Matrix& d_state, KeyGradients& d_keys, HeadGradients& d_head) {
  const auto own = [&](const auto& tensor) { return at(tensor, span.batch, span.first + t, head); };
  const Token token(args, span.batch, span.first + t, head);
  const Vector e = token.residual(state);
  Vector d_o = vector_of(own(args.d_o));
  multiply(d_o, *args.scale);
  const float u_dot_d_o = token.beta * dot(e, d_o);

  Vector d_u(e.size());
  float d_g = 0;
  for (std::int64_t i = 0; i < std::ssize(token.k); ++i) {
    add_scaled(d_state[i], token.q[i], d_o);
    d_keys.q[t][i] += token.decay * dot(state[i], d_o) + token.k[i] * u_dot_d_o;
    d_keys.k[t][i] += token.beta * dot(d_state[i], e);
    add_scaled(d_u, token.k[i], d_state[i]);
    d_g += token.decay * dot(d_state[i], state[i]);
  }

  Vector d_v = d_u;
  multiply(d_v, token.beta);
  for (std::int64_t i = 0; i < std::ssize(token.p); ++i) {
    const float d_p = -token.read_decay * dot(state[i], d_v);
    d_keys.p[t][i] += d_p;
    d_g += args.read == CombaRead::kAfterDecay ? token.p[i] * d_p : 0;
    multiply(d_state[i], token.decay);
    add_scaled(d_state[i], -token.read_decay * token.p[i], d_v);
  }
  store_row(own(args.d_v), d_v);
  store(own(args.d_beta), dot(d_u, e) * token.gates.beta_slope);
  store(own(args.d_g), d_g * token.gates.log_gate_slope);
  d_head.a_log += d_g == 0 ? 0 : d_g * token.gates.log_gate;
  d_head.dt_bias += d_g * token.gates.log_gate_slope;
}

/// Keeps 2 sqrt(T) states: a checkpoint for each interval of sqrt(T) tokens, and all of one
/// interval.
void backward_head(const CombaBackwardArgs& args, const Span& span, int sequence, std::int64_t head,
                   KeyGradients& d_keys, HeadGradients& d_head) {
  const int interval = static_cast<int>(std::sqrt(span.length)) + 1;
  // Sets `states` to those before every `step`th token of [first, end).
  const auto recompute = [&](Matrix state, int first, int end, int step,
                             std::vector<Matrix>& states) {
    states.resize(ceil_div(end - first, step), state);
    for (int t = first; t < end; ++t) {
      if ((t - first) % step == 0) {
        states[(t - first) / step] = state;
      }
      Token(args, span.batch, span.first + t, head).advance(state);
    }
  };

  std::vector<Matrix> checkpoints, states;
  recompute(load_state(args, args.initial_state, sequence, head), 0, span.length, interval,
            checkpoints);
  Matrix d_state = load_state(args, args.d_final_state, sequence, head);
  for (int end = span.length; end > 0;) {
    const int first = (end - 1) / interval * interval;
    recompute(checkpoints[first / interval], first, end, 1, states);
    for (int t = end - 1; t >= first; --t) {
      step_back(args, span, t, head, states[t - first], d_state, d_keys, d_head);
    }
    end = first;
  }
  store_state(args.d_initial_state, sequence, head, d_state);
}

/// Turns the gradient of y = n x, with n the factor of l2norm, into n (d_y - (y . d_y) y).
void through_l2norm(Vector x, std::span<float> gradient) {
  const float factor = l2norm_factor(x);
  multiply(x, factor);
  add_scaled(gradient, -dot(x, gradient), x);
  multiply(gradient, factor);
}

void backward_key_head(const CombaBackwardArgs& args, const Span& span, int sequence,
                       std::int64_t key_head, HeadGradients* d_heads) {
  const Matrix zeros(span.length, args.q.shape[3]);
  KeyGradients d_keys{zeros, zeros, zeros};
  const std::int64_t group = args.v.shape[2] / args.q.shape[2];
  for (std::int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    backward_head(args, span, sequence, head, d_keys, d_heads[head]);
  }

  for (int t = 0; t < span.length; ++t) {
    const auto finish = [&](const TensorView& x, const MutableTensorView& d_x, Matrix& sums) {
      if (args.l2norm) {
        through_l2norm(vector_of(at(x, span.batch, span.first + t, key_head)), sums[t]);
      }
      store_row(at(d_x, span.batch, span.first + t, key_head), sums[t]);
    };
    if (args.p) {
      finish(*args.p, *args.d_p, d_keys.p);
    } else {
      add_scaled(d_keys.k[t], 1, d_keys.p[t]);
    }
    finish(args.q, args.d_q, d_keys.q);
    finish(args.k, args.d_k, d_keys.k);
  }
}

/// A tensor (B, T, HV) as (B, T, HV, 1).
MutableTensorView as_rows(MutableTensorView gates) {
  gates.shape[gates.rank++] = 1;
  return gates;
}

}  // namespace

void backward_on_cpu(const CombaBackwardArgs& args) {
  const Sequences sequences(args.v, args.cu_seqlens);
  for (const MutableTensorView& gradient :
       {args.d_q, args.d_k, args.d_v, args.d_p.value_or(args.d_k), as_rows(args.d_beta),
        as_rows(args.d_g)}) {
    zero_padding(gradient, sequences);
  }
  const std::int64_t heads = args.v.shape[2];
  std::vector<HeadGradients> d_heads(sequences.count * heads);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    for (std::int64_t key_head = 0; key_head < args.q.shape[2]; ++key_head) {
      backward_key_head(args, sequences[sequence], sequence, key_head,
                        d_heads.data() + sequence * heads);
    }
  }
  for (std::int64_t head = 0; args.d_a_log && head < heads; ++head) {
    HeadGradients sum;
    for (int sequence = 0; sequence < sequences.count; ++sequence) {
      sum.a_log += d_heads[sequence * heads + head].a_log;
      sum.dt_bias += d_heads[sequence * heads + head].dt_bias;
    }
    store(at(*args.d_a_log, head), static_cast<float>(sum.a_log));
    if (args.d_dt_bias) {
      store(at(*args.d_dt_bias, head), static_cast<float>(sum.dt_bias));
    }
  }
}

}  // namespace longwave::comba
