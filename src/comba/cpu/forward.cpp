#include "comba/checkpoints.h"
#include "comba/cpu/token.h"
#include "comba/dispatch.h"
#include "common/sequences.h"
#include "cpu/elements.h"
#include "cpu/math.h"

namespace longwave::comba {
namespace {

void run_head(const Forward& args, int sequence, const Span& span, std::int64_t head) {
  const Slots slots = args.slots();
  const Checkpoints checkpoints(args.checkpoints);
  int checkpoint = checkpoints.first_after(span.first);
  Matrix state = load_state(args, slots.is_read(sequence) ? args.initial_state : std::nullopt,
                            slots[sequence], head);
  for (int t = span.first; t < span.first + span.length; ++t) {
    const Token token(args, span.batch, t, head);
    token.advance(state);

    // o = S^T (scale q)
    Vector o(token.v.size());
    for (std::int64_t i = 0; i < std::ssize(token.q); ++i) {
      add_scaled(o, *args.scale * token.q[i], state[i]);
    }
    store_row(at(args.o, span.batch, t, head), o);

    for (; checkpoints.end(checkpoint) == t + 1; ++checkpoint) {
      store_state(args.final_state, checkpoints.slots[checkpoint], head, state);
    }
    if (args.write_indices) {
      if (const auto slot = Indices(at(*args.write_indices, span.batch))[t]; slot >= 0) {
        store_state(args.final_state, slot, head, state);
      }
    }
  }
  if (!args.write_indices) {
    store_state(args.final_state, slots[sequence], head, state);
  }
}

}  // namespace

void forward_on_cpu(const Forward& args) {
  const Sequences sequences(args.v, args.cu_seqlens);
  const Slots slots = args.slots();
  zero_padding(args.o, sequences, slots);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    for (std::int64_t head = 0; head < args.v.shape[2]; ++head) {
      const Span span = sequences[sequence];
      if (slots[sequence] >= 0 && (span.length > 0 || !args.in_place)) {
        run_head(args, sequence, span, head);
      }
    }
  }
}

}  // namespace longwave::comba
