#include "runtime/api.h"

#include <optional>
#include <string_view>
#include <utility>

#include "comba/dispatch.h"
#include "comba/value_checks.h"
#include "longwave/comba.h"
#include "runtime/checks.h"
#include "runtime/sequence_checks.h"

namespace longwave {
namespace {

void check_raw_gates(const CombaRawGates& raw, const Argument& v, std::int64_t value_heads) {
  for (const auto& [name, view] : {std::pair("A_log", &raw.a_log), {"dt_bias", &raw.dt_bias}}) {
    if (view->has_value()) {
      Argument(name, **view)
          .has_shape("(HV)", {value_heads})
          .is_float32_or_has_dtype_of(v)
          .is_on_device_of(v);
    }
  }
  if (raw.dt_bias && !raw.a_log) {
    reject("dt_bias", "none without A_log", "a tensor");
  }
  if (raw.beta_max && *raw.beta_max != 1 && *raw.beta_max != 2) {
    reject("beta_max", "1, 2 or none", *raw.beta_max);
  }
}

/// The inputs but for the states. Returns the number of sequences.
template <class Args>
std::int64_t check_tokens(const Args& args) {
  const Argument q("q", args.q);
  const Argument v("v", args.v);
  const std::int64_t batch = args.q.shape[0];
  const std::int64_t tokens = args.q.shape[1];
  const std::int64_t key_heads = args.q.shape[2];
  const std::int64_t value_heads = args.v.shape[2];

  q.has_shape("(B, T, H, K)", {kAny, kAny, kAny, kAny})
      .has_width("K", 1, kCombaMaxKeyDim)
      .is_floating();
  Argument("k", args.k).is_like(q);
  if (args.p) {
    Argument("p", *args.p).is_like(q);
  }
  v.has_shape("(B, T, HV, V)", {batch, tokens, kAny, kAny})
      .has_width("V", 0, kCombaMaxValueDim)
      .has_dtype_of(q)
      .is_on_device_of(q);
  if (!is_multiple(value_heads, key_heads)) {
    reject("v", concat("a multiple of the ", key_heads, " heads of q"), value_heads);
  }
  for (const Argument& gate : {Argument("beta", args.beta), Argument("g", args.g)}) {
    gate.has_shape("(B, T, HV)", {batch, tokens, value_heads})
        .is_float32_or_has_dtype_of(v)
        .is_on_device_of(q);
  }
  check_raw_gates(args.raw_gates, v, value_heads);
  return check_sequences(q, args.cu_seqlens);
}

template <class View, class Args>
void check_states(std::string_view name, const std::optional<View>& states, std::int64_t count,
                  const Args& args) {
  if (states) {
    Argument(name, *states)
        .has_shape("(N, HV, K, V)", {count, args.v.shape[2], args.q.shape[3], args.v.shape[3]})
        .has_dtype(DType::kFloat32)
        .is_on_device_of(Argument("q", args.q));
  }
}

/// A call that advances a pool in place.
void check_in_place(const comba::Forward& args) {
  const Argument q("q", args.q);
  const std::int64_t sequences = check_tokens(args);
  Argument("out", args.o).is_like(Argument("v", args.v));
  Argument("state", *args.final_state)
      .has_shape("(N, HV, K, V)", {args.state_indices ? kAny : sequences, args.v.shape[2],
                                   args.q.shape[3], args.v.shape[3]})
      .is_floating()
      .is_on_device_of(q);
  check_slots(q, sequences, args.state_indices, args.has_state);
  if (args.write_indices) {
    Argument("write_indices", *args.write_indices)
        .has_shape("(B, T)", {args.q.shape[0], args.q.shape[1]})
        .is_integer()
        .is_on_device_of(q);
  }
  if (args.checkpoints) {
    Argument("checkpoints", *args.checkpoints)
        .has_shape("(M, 2)", {kAny, 2})
        .is_integer()
        .is_on_device_of(q);
  }
}

struct ForwardOperator {
  using Args = comba::Forward;
  static constexpr auto on_cpu = comba::forward_on_cpu;
  static constexpr auto on_gpu = comba::forward_on_gpu;
  static void check_values(const Args& args, const Context& context) {
    comba::check_values(args, context);
  }
};

struct Comba : ForwardOperator {
  /// Without tokens, states are still handed on.
  static TensorView result(const Args& args) {
    return is_empty(args.o) ? args.final_state.value_or(args.o) : args.o;
  }

  static void check(const Args& args) {
    const std::int64_t sequences = check_tokens(args);
    Argument("o", args.o).is_like(Argument("v", args.v));
    check_states("initial_state", args.initial_state, sequences, args);
    check_states("final_state", args.final_state, sequences, args);
  }
};

struct CombaBackward {
  using Args = CombaBackwardArgs;
  static constexpr auto on_cpu = comba::backward_on_cpu;
  static constexpr auto on_gpu = comba::backward_on_gpu;
  static void check_values(const Args& args, const Context& context) {
    comba::check_values(args, context);
  }

  /// Not d_v: without values, the other gradients are still set to zero.
  static TensorView result(const Args& args) {
    const TensorView d_state = args.d_initial_state.value_or(args.d_q);
    return !is_empty(args.d_q)  ? TensorView(args.d_q)
           : !is_empty(d_state) ? d_state
                                : TensorView(args.d_a_log.value_or(args.d_q));
  }

  static void check(const Args& args) {
    const std::int64_t sequences = check_tokens(args);
    Argument("d_o", args.d_o).is_like(Argument("v", args.v));
    Argument("d_q", args.d_q).is_like(Argument("q", args.q));
    Argument("d_k", args.d_k).is_like(Argument("k", args.k));
    Argument("d_v", args.d_v).is_like(Argument("v", args.v));
    check_gradient_of("p", args.p, "d_p", args.d_p);
    check_gradient_of("A_log", args.raw_gates.a_log, "d_a_log", args.d_a_log);
    check_gradient_of("dt_bias", args.raw_gates.dt_bias, "d_dt_bias", args.d_dt_bias);
    Argument("d_beta", args.d_beta).is_like(Argument("beta", args.beta));
    Argument("d_g", args.d_g).is_like(Argument("g", args.g));
    check_states("initial_state", args.initial_state, sequences, args);
    check_states("d_final_state", args.d_final_state, sequences, args);
    check_states("d_initial_state", args.d_initial_state, sequences, args);
  }
};

struct CombaPrefill : ForwardOperator {
  static constexpr auto check = check_in_place;
};

struct CombaStep : CombaPrefill {
  static constexpr auto on_gpu = comba::step_on_gpu;
};

}  // namespace

std::size_t workspace_bytes(const CombaArgs& args) {
  return api::workspace_bytes<Comba>(comba::as_forward(args));
}

void run(const CombaArgs& args, const Context& context) {
  api::run<Comba>(comba::as_forward(args), context);
}

std::size_t workspace_bytes(const CombaBackwardArgs& args) {
  return api::workspace_bytes<CombaBackward>(args);
}

void run(const CombaBackwardArgs& args, const Context& context) {
  api::run<CombaBackward>(args, context);
}

std::size_t workspace_bytes(const CombaPrefillArgs& args) {
  return api::workspace_bytes<CombaPrefill>(comba::as_forward(args));
}

void run(const CombaPrefillArgs& args, const Context& context) {
  api::run<CombaPrefill>(comba::as_forward(args), context);
}

std::size_t workspace_bytes(const CombaStepArgs& args) {
  return api::workspace_bytes<CombaStep>(comba::as_forward(args));
}

void run(const CombaStepArgs& args, const Context& context) {
  api::run<CombaStep>(comba::as_forward(args), context);
}

}  // namespace longwave
