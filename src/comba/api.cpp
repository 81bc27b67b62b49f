#include "runtime/api.h"

#include <cmath>
#include <optional>
#include <string_view>

#include "comba/dispatch.h"
#include "cpu/elements.h"
#include "longwave/comba.h"
#include "runtime/checks.h"
#include "runtime/host_copy.h"
#include "runtime/sequence_checks.h"
#include "runtime/settings.h"

namespace longwave {
namespace {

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
  return check_sequences(args.q, args.cu_seqlens);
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

void check_gate_values(const TensorView& g, const Context& context) {
  if (!settings().check_values) {
    return;
  }
  const HostCopy copy(g, context);
  for (std::int64_t b = 0; b < g.shape[0]; ++b) {
    for (std::int64_t t = 0; t < g.shape[1]; ++t) {
      for (std::int64_t h = 0; h < g.shape[2]; ++h) {
        const float gate = load(at(copy.view(), b, t, h));
        if (gate > 0 || std::isnan(gate)) {
          reject(concat("g[", b, ", ", t, ", ", h, "]"), "a log gate in [-inf, 0]", gate);
        }
      }
    }
  }
}

template <class Args>
void check_bounds_and_gates(const Args& args, const Context& context) {
  TensorView used_gates = args.g;
  if (args.cu_seqlens) {
    used_gates.shape[1] = check_cu_seqlens_values(*args.cu_seqlens, args.q.shape[1], context);
  }
  check_gate_values(used_gates, context);
}

struct Comba {
  using Args = CombaArgs;
  static constexpr auto on_cpu = comba::run_on_cpu;
  static constexpr auto on_gpu = comba::run_on_gpu;
  static constexpr auto check_values = check_bounds_and_gates<Args>;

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
  static constexpr auto check_values = check_bounds_and_gates<Args>;

  /// Not d_v: without values, the other gradients are still set to zero.
  static TensorView result(const Args& args) {
    return is_empty(args.d_q) ? args.d_initial_state.value_or(args.d_q) : args.d_q;
  }

  static void check(const Args& args) {
    const std::int64_t sequences = check_tokens(args);
    Argument("d_o", args.d_o).is_like(Argument("v", args.v));
    Argument("d_q", args.d_q).is_like(Argument("q", args.q));
    Argument("d_k", args.d_k).is_like(Argument("k", args.k));
    Argument("d_v", args.d_v).is_like(Argument("v", args.v));
    if (args.p && args.d_p) {
      Argument("d_p", *args.d_p).is_like(Argument("p", *args.p));
    } else if (args.p) {
      reject("d_p", "a tensor with p", "none");
    } else if (args.d_p) {
      reject("d_p", "none without p", "a tensor");
    }
    Argument("d_beta", args.d_beta).is_like(Argument("beta", args.beta));
    Argument("d_g", args.d_g).is_like(Argument("g", args.g));
    check_states("initial_state", args.initial_state, sequences, args);
    check_states("d_final_state", args.d_final_state, sequences, args);
    check_states("d_initial_state", args.d_initial_state, sequences, args);
  }
};

struct CombaStep {
  using Args = CombaStepArgs;
  static constexpr auto on_cpu = comba::step_on_cpu;
  static constexpr auto on_gpu = comba::step_on_gpu;

  static void check(const Args& args) {
    const std::int64_t requests = check_tokens(comba::as_call(args));
    Argument("o", args.o).is_like(Argument("v", args.v));
    check_states("state", std::optional(args.state), args.state_indices ? kAny : requests, args);
    if (args.state_indices) {
      check_state_indices(args.q, *args.state_indices);
    }
  }

  static void check_values(const Args& args, const Context& context) {
    if (args.state_indices) {
      check_state_index_values(*args.state_indices, args.state.shape[0], context);
    }
    check_gate_values(args.g, context);
  }
};

}  // namespace

std::size_t workspace_bytes(const CombaArgs& args) { return api::workspace_bytes<Comba>(args); }

void run(const CombaArgs& args, const Context& context) { api::run<Comba>(args, context); }

std::size_t workspace_bytes(const CombaBackwardArgs& args) {
  return api::workspace_bytes<CombaBackward>(args);
}

void run(const CombaBackwardArgs& args, const Context& context) {
  api::run<CombaBackward>(args, context);
}

std::size_t workspace_bytes(const CombaStepArgs& args) {
  return api::workspace_bytes<CombaStep>(args);
}

void run(const CombaStepArgs& args, const Context& context) { api::run<CombaStep>(args, context); }

}  // namespace longwave
