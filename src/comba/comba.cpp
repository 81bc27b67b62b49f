#include "longwave/comba.h"

#include <cmath>
#include <string_view>

#include "comba/backends.h"
#include "runtime/checks.h"
#include "runtime/dispatch.h"
#include "runtime/elements.h"
#include "runtime/host_copy.h"
#include "runtime/sequence_checks.h"
#include "runtime/settings.h"

namespace longwave {
namespace {

constexpr std::int64_t kLargestValueDim = 512;

/// Everything but the states. Returns the number of sequences.
std::int64_t check_tokens(const CombaArgs& args) {
  const Argument q("q", args.q);
  const Argument v("v", args.v);
  const std::int64_t batch = args.q.shape[0];
  const std::int64_t tokens = args.q.shape[1];
  const std::int64_t key_heads = args.q.shape[2];
  const std::int64_t value_heads = args.v.shape[2];

  q.has_shape("(B, T, H, K)", {kAny, kAny, kAny, kAny})
      .has_width("K", 1, comba::kLargestKeyDim)
      .is_floating();
  Argument("k", args.k).is_like(q);
  if (args.p) {
    Argument("p", *args.p).is_like(q);
  }
  v.has_shape("(B, T, HV, V)", {batch, tokens, kAny, kAny})
      .has_width("V", 0, kLargestValueDim)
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
  Argument("o", args.o).is_like(v);
  return check_sequences(args.q, args.cu_seqlens);
}

void check_states(std::string_view name, const TensorView& states, std::int64_t count,
                  const TensorView& q, const TensorView& v) {
  Argument(name, states)
      .has_shape("(N, HV, K, V)", {count, v.shape[2], q.shape[3], v.shape[3]})
      .has_dtype(DType::kFloat32)
      .is_on_device_of(Argument("q", q));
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

struct Comba {
  using Args = CombaArgs;
  static constexpr auto on_cpu = comba::run_on_cpu;
  static constexpr auto on_gpu = comba::run_on_gpu;

  /// Without tokens, states are still handed on.
  static TensorView result(const Args& args) {
    return is_empty(args.o) ? args.final_state.value_or(args.o) : args.o;
  }

  static void check(const Args& args) {
    const std::int64_t sequences = check_tokens(args);
    if (args.initial_state) {
      check_states("initial_state", *args.initial_state, sequences, args.q, args.v);
    }
    if (args.final_state) {
      check_states("final_state", *args.final_state, sequences, args.q, args.v);
    }
  }

  static void check_values(const Args& args, const Context& context) {
    TensorView used_gates = args.g;
    if (args.cu_seqlens) {
      used_gates.shape[1] = check_cu_seqlens_values(*args.cu_seqlens, args.q.shape[1], context);
    }
    check_gate_values(used_gates, context);
  }
};

struct CombaStep {
  using Args = CombaStepArgs;
  static constexpr auto on_cpu = comba::step_on_cpu;
  static constexpr auto on_gpu = comba::step_on_gpu;

  static void check(const Args& args) {
    const std::int64_t requests = check_tokens(comba::as_call(args));
    check_states("state", args.state, args.state_indices ? kAny : requests, args.q, args.v);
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

std::size_t workspace_bytes(const CombaArgs& args) {
  return dispatch::workspace_bytes<Comba>(args);
}

void run(const CombaArgs& args, const Context& context) { dispatch::run<Comba>(args, context); }

std::size_t workspace_bytes(const CombaStepArgs& args) {
  return dispatch::workspace_bytes<CombaStep>(args);
}

void run(const CombaStepArgs& args, const Context& context) {
  dispatch::run<CombaStep>(args, context);
}

}  // namespace longwave
