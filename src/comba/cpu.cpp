#include <algorithm>
#include <cmath>

#include "comba/backends.h"
#include "device/sequences.h"
#include "runtime/cpu_math.h"
#include "runtime/elements.h"

namespace longwave::comba {
namespace {

using device::Span;

void run_tokens(const CombaArgs& args, const Span& span, std::int64_t head, Matrix& state) {
  const std::int64_t key_dim = args.q.shape[3];
  const std::int64_t value_dim = args.v.shape[3];
  const std::int64_t key_head = head / (args.v.shape[2] / args.q.shape[2]);

  Vector q(key_dim), k(key_dim), p(key_dim), u(value_dim), o(value_dim);
  for (int b = span.batch, t = span.first; t < span.first + span.length; ++t) {
    load_row(at(args.q, b, t, key_head), q);
    load_row(at(args.k, b, t, key_head), k);
    load_row(at(args.p.value_or(args.k), b, t, key_head), p);
    if (args.l2norm) {
      for (Vector* x : {&q, &k, &p}) {
        multiply(*x, 1 / std::sqrt(dot(*x, *x) + kL2NormEpsilon));
      }
    }
    const float decay = std::exp(load(at(args.g, b, t, head)));

    // u = beta (v - S^T p), with S as it is after its decay or before
    const float read_decay = args.read == CombaRead::kAfterDecay ? decay : 1;
    load_row(at(args.v, b, t, head), u);
    for (std::int64_t i = 0; i < key_dim; ++i) {
      add_scaled(u, -read_decay * p[i], state[i]);
    }
    multiply(u, load(at(args.beta, b, t, head)));

    // S = exp(g) S + k u^T, then o = S^T (scale q)
    std::ranges::fill(o, 0);
    for (std::int64_t i = 0; i < key_dim; ++i) {
      multiply(state[i], decay);
      add_scaled(state[i], k[i], u);
      add_scaled(o, *args.scale * q[i], state[i]);
    }
    store_row(at(args.o, b, t, head), o);
  }
}

/// `slot` is the sequence's index in the initial and final states.
void run_head(const CombaArgs& args, const Span& span, std::int64_t slot, std::int64_t head) {
  const std::int64_t key_dim = args.q.shape[3];
  Matrix state(key_dim, args.v.shape[3]);
  for (std::int64_t i = 0; args.initial_state && i < key_dim; ++i) {
    load_row(at(*args.initial_state, slot, head, i), state[i]);
  }
  run_tokens(args, span, head, state);
  for (std::int64_t i = 0; args.final_state && i < key_dim; ++i) {
    store_row(at(*args.final_state, slot, head, i), state[i]);
  }
}

void run_sequences(const CombaArgs& args, const std::optional<TensorView>& state_indices) {
  const device::Sequences sequences(args.v, args.cu_seqlens);
  const device::Indices slots(state_indices);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    for (std::int64_t head = 0; head < args.v.shape[2]; ++head) {
      if (const std::int64_t slot = state_indices ? slots[sequence] : sequence; slot >= 0) {
        run_head(args, sequences[sequence], slot, head);
      }
    }
  }
}

}  // namespace

void run_on_cpu(const CombaArgs& args) {
  if (args.cu_seqlens) {
    zero_tokens(args.o, 0, device::Indices(args.cu_seqlens)[args.cu_seqlens->shape[0] - 1]);
  }
  run_sequences(args, std::nullopt);
}

void step_on_cpu(const CombaStepArgs& args) {
  for (std::int64_t b = 0; args.state_indices && b < args.o.shape[0]; ++b) {
    if (device::Indices(args.state_indices)[b] < 0) {
      zero_tokens(args.o, b, 0);
    }
  }
  run_sequences(as_call(args), args.state_indices);
}

}  // namespace longwave::comba
