#include "runtime/api.h"

#include <string_view>

#include "based/dispatch.h"
#include "longwave/based.h"
#include "runtime/checks.h"
#include "runtime/sequence_checks.h"

namespace longwave {
namespace {

/// Checks q, k, v and o. Returns the number of sequences.
template <class Args>
std::int64_t check_tokens(const Args& args) {
  const Argument q("q", args.q);
  const Argument v("v", args.v);

  q.has_shape("(B, T, H, K)", {kAny, kAny, kAny, kAny})
      .has_width("K", 1, kBasedMaxKeyDim)
      .is_floating();
  Argument("k", args.k).is_like(q);
  v.has_shape("(B, T, H, V)", {args.q.shape[0], args.q.shape[1], args.q.shape[2], kAny})
      .has_width("V", 1, kBasedMaxValueDim)
      .has_dtype_of(q)
      .is_on_device_of(q);
  Argument("o", args.o).is_like(v);
  return check_sequences(q, args.cu_seqlens);
}

template <class View, class Args>
void check_states(std::string_view name, const std::optional<View>& states, std::int64_t count,
                  const Args& args) {
  if (!states) {
    return;
  }
  const std::int64_t key_dim = args.q.shape[3];
  if (key_dim > kBasedMaxStateKeyDim) {
    reject("q", concat("K of at most ", kBasedMaxStateKeyDim, " with ", name), key_dim);
  }
  Argument(name, *states)
      .has_shape("(N, H, (K + 1)(K + 2) / 2, V + 1)",
                 {count, args.q.shape[2], based_state_rows(key_dim), args.v.shape[3] + 1})
      .has_dtype(DType::kFloat32)
      .is_on_device_of(Argument("q", args.q));
}

template <class View>
void check_denominators(const std::optional<View>& denominators, const TensorView& q) {
  if (denominators) {
    Argument("denominators", *denominators)
        .has_shape("(B, T, H)", {q.shape[0], q.shape[1], q.shape[2]})
        .has_dtype(DType::kFloat32)
        .is_on_device_of(Argument("q", q));
  }
}

template <class Args>
void check_bounds(const Args& args, const Context& context) {
  if (args.cu_seqlens) {
    check_cu_seqlens_values(*args.cu_seqlens, args.q.shape[1], context);
  }
}

struct Based {
  using Args = BasedArgs;
  static constexpr auto on_cpu = based::run_on_cpu;
  static constexpr auto on_gpu = based::run_on_gpu;
  static constexpr auto check_values = check_bounds<Args>;

  /// Without tokens, the final state is still written.
  static TensorView result(const Args& args) {
    return is_empty(args.o) ? args.final_state.value_or(args.o) : args.o;
  }

  static void check(const Args& args) {
    const std::int64_t sequences = check_tokens(args);
    check_states("initial_state", args.initial_state, sequences, args);
    check_states("final_state", args.final_state, sequences, args);
    check_denominators(args.denominators, args.q);
    if (args.denominators && !args.use_norm) {
      reject("denominators", "none without use_norm", "a tensor");
    }
  }
};

struct BasedBackward {
  using Args = BasedBackwardArgs;
  static constexpr auto on_cpu = based::backward_on_cpu;
  static constexpr auto on_gpu = based::backward_on_gpu;
  static constexpr auto check_values = check_bounds<Args>;

  static TensorView result(const Args& args) {
    return is_empty(args.d_q) ? args.d_initial_state.value_or(args.d_q) : args.d_q;
  }

  static void check(const Args& args) {
    const std::int64_t sequences = check_tokens(args);
    Argument("d_o", args.d_o).is_like(Argument("o", args.o));
    Argument("d_q", args.d_q).is_like(Argument("q", args.q));
    Argument("d_k", args.d_k).is_like(Argument("k", args.k));
    Argument("d_v", args.d_v).is_like(Argument("v", args.v));
    check_states("initial_state", args.initial_state, sequences, args);
    check_states("d_final_state", args.d_final_state, sequences, args);
    check_states("d_initial_state", args.d_initial_state, sequences, args);
    check_denominators(args.denominators, args.q);
  }
};

struct BasedStep {
  using Args = BasedStepArgs;
  static constexpr auto on_cpu = based::step_on_cpu;
  static constexpr auto on_gpu = based::step_on_gpu;

  static void check(const Args& args) {
    const std::int64_t requests = check_tokens(based::as_call(args));
    check_states("state", std::optional(args.state), args.state_indices ? kAny : requests, args);
    check_slots(Argument("q", args.q), requests, args.state_indices);
  }

  static void check_values(const Args& args, const Context& context) {
    if (args.state_indices) {
      check_state_index_values(*args.state_indices, args.state.shape[0], context);
    }
  }
};

}  // namespace

std::size_t workspace_bytes(const BasedArgs& args) { return api::workspace_bytes<Based>(args); }

void run(const BasedArgs& args, const Context& context) { api::run<Based>(args, context); }

std::size_t workspace_bytes(const BasedBackwardArgs& args) {
  return api::workspace_bytes<BasedBackward>(args);
}

void run(const BasedBackwardArgs& args, const Context& context) {
  api::run<BasedBackward>(args, context);
}

std::size_t workspace_bytes(const BasedStepArgs& args) {
  return api::workspace_bytes<BasedStep>(args);
}

void run(const BasedStepArgs& args, const Context& context) { api::run<BasedStep>(args, context); }

}  // namespace longwave
