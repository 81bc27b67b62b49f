#include "comba/cpu/token.h"
#include "comba/dispatch.h"
#include "common/sequences.h"
#include "cpu/elements.h"
#include "cpu/math.h"

namespace longwave::comba {
namespace {

/// `slot` is the sequence's index in the initial and final states.
void run_head(const CombaArgs& args, const Span& span, std::int64_t slot, std::int64_t head) {
  Matrix state = load_state(args, args.initial_state, slot, head);
  for (int t = span.first; t < span.first + span.length; ++t) {
    const Token token(args, span.batch, t, head);
    token.advance(state);

    // o = S^T (scale q)
    Vector o(token.v.size());
    for (std::int64_t i = 0; i < std::ssize(token.q); ++i) {
      add_scaled(o, *args.scale * token.q[i], state[i]);
    }
    store_row(at(args.o, span.batch, t, head), o);
  }
  store_state(args.final_state, slot, head, state);
}

void run_sequences(const CombaArgs& args, const std::optional<TensorView>& state_indices) {
  const Sequences sequences(args.v, args.cu_seqlens);
  const Indices slots(state_indices);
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
    zero_tokens(args.o, 0, Indices(args.cu_seqlens)[args.cu_seqlens->shape[0] - 1]);
  }
  run_sequences(args, std::nullopt);
}

void step_on_cpu(const CombaStepArgs& args) {
  for (std::int64_t b = 0; args.state_indices && b < args.o.shape[0]; ++b) {
    if (Indices(args.state_indices)[b] < 0) {
      zero_tokens(args.o, b, 0);
    }
  }
  run_sequences(as_call(args), args.state_indices);
}

}  // namespace longwave::comba
