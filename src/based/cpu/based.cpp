#include <optional>
#include <span>

#include "based/cpu/state.h"
#include "based/dispatch.h"
#include "common/sequences.h"
#include "cpu/elements.h"
#include "cpu/math.h"

// Keys become x = (1, k), queries z = (1, scale q) and values y = (v, 1), so that the weighted sum
// of the values ends in the sum of the weights.
namespace longwave::based {
namespace {

/// One head of one sequence.
struct Head {
  Span span;
  std::int64_t index;
  std::int64_t slot;  ///< of the sequence, in tensors of states

  template <class View>
  [[nodiscard]] View token(const View& tensor, int t) const {
    return at(tensor, span.batch, span.first + t, index);
  }
};

Vector one_then(const TensorView& row, float scale = 1) {
  Vector x(row.shape[0] + 1);
  load_row(row, std::span(x).subspan(1));
  multiply(x, scale);
  x.front() = 1;
  return x;
}

Vector followed_by(const TensorView& row, float last) {
  Vector y(row.shape[0] + 1, last);
  load_row(row, y);
  return y;
}

/// Calls `sweep` with a state that is loaded from `first`, and then stored to `last`.
template <class Args, class Sweep>
void with_state(const Args& args, const Head& head, Moments::Of side,
                const std::optional<TensorView>& first,
                const std::optional<MutableTensorView>& last, Sweep sweep) {
  if (args.q.shape[3] > kBasedMaxStateKeyDim) {
    KvCache cache;
    sweep(cache);
    return;
  }
  Moments moments(side, static_cast<int>(args.q.shape[3]), args.v.shape[3] + 1);
  if (first) {
    moments.load(at(*first, head.slot, head.index));
  }
  sweep(moments);
  if (last) {
    moments.store(at(*last, head.slot, head.index));
  }
}

void forward(const BasedArgs& args, const Head& head) {
  const auto sweep = [&](auto& past) {
    for (int t = 0; t < head.span.length; ++t) {
      past.add(one_then(head.token(args.k, t)), followed_by(head.token(args.v, t), 1));
      Vector sum = past.read(one_then(head.token(args.q, t), *args.scale));
      const float denominator = args.use_norm ? sum.back() + kDenominatorEpsilon : 1;
      multiply(sum, 1 / denominator);
      store_row(head.token(args.o, t), sum);
      if (args.denominators) {
        store(head.token(*args.denominators, t), denominator);
      }
    }
  };
  with_state(args, head, Moments::Of::kKeys, args.initial_state, args.final_state, sweep);
}

/// The gradient of a token's weighted sum: (d_o, -d_o . o) / denominator, or (d_o, 0).
Vector sum_gradient(const BasedBackwardArgs& args, const Head& head, int t) {
  Vector g = followed_by(head.token(args.d_o, t), 0);
  if (args.denominators) {
    g.back() = -dot(g, followed_by(head.token(args.o, t), 0));
    multiply(g, 1 / load(head.token(*args.denominators, t)));
  }
  return g;
}

/// A query's gradient comes from the keys up to it.
void backward_to_queries(const BasedBackwardArgs& args, const Head& head) {
  const auto sweep = [&](auto& past) {
    for (int t = 0; t < head.span.length; ++t) {
      past.add(one_then(head.token(args.k, t)), followed_by(head.token(args.v, t), 1));
      const Vector z = one_then(head.token(args.q, t), *args.scale);
      Vector d_q = past.gradient(z, sum_gradient(args, head, t));
      multiply(d_q, *args.scale);
      store_row(head.token(args.d_q, t), d_q);
    }
  };
  with_state(args, head, Moments::Of::kKeys, args.initial_state, std::nullopt, sweep);
}

/// Backwards in time: a key attends to the queries from it on, with their gradients as values.
void backward_to_keys(const BasedBackwardArgs& args, const Head& head) {
  const auto sweep = [&](auto& future) {
    for (int t = head.span.length - 1; t >= 0; --t) {
      future.add(one_then(head.token(args.q, t), *args.scale), sum_gradient(args, head, t));
      const Vector x = one_then(head.token(args.k, t));
      store_row(head.token(args.d_k, t), future.gradient(x, followed_by(head.token(args.v, t), 1)));
      store_row(head.token(args.d_v, t), future.read(x));
    }
  };
  with_state(args, head, Moments::Of::kQueries, args.d_final_state, args.d_initial_state, sweep);
}

template <class Args>
void for_each_head(const Args& args, void (*visit)(const Args&, const Head&),
                   const std::optional<TensorView>& state_indices = std::nullopt) {
  const Sequences sequences(args.v, args.cu_seqlens);
  const Indices slots(state_indices);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    for (std::int64_t head = 0; head < args.v.shape[2]; ++head) {
      if (const std::int64_t slot = state_indices ? slots[sequence] : sequence; slot >= 0) {
        visit(args, {.span = sequences[sequence], .index = head, .slot = slot});
      }
    }
  }
}

}  // namespace

void run_on_cpu(const BasedArgs& args) {
  zero_padding(args.o, Sequences(args.v, args.cu_seqlens));
  for_each_head(args, forward);
}

void backward_on_cpu(const BasedBackwardArgs& args) {
  for (const MutableTensorView& gradient : {args.d_q, args.d_k, args.d_v}) {
    zero_padding(gradient, Sequences(args.v, args.cu_seqlens));
  }
  for_each_head(args, backward_to_queries);
  for_each_head(args, backward_to_keys);
}

void step_on_cpu(const BasedStepArgs& args) {
  zero_padding(args.o, Sequences(args.o, std::nullopt),
               Slots(args.state_indices, std::nullopt, args.state.shape[0]));
  for_each_head(as_call(args), forward, args.state_indices);
}

}  // namespace longwave::based
