#include "longwave/comba.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <tuple>

#include "kernel.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

CombaRawGates raw_gates(const OptionalTensor& a_log, const OptionalTensor& dt_bias,
                        std::optional<double> beta_max) {
  return {input_view("A_log", a_log), input_view("dt_bias", dt_bias), beta_max};
}

/// The members that every operator's arguments begin with.
template <class Args>
void set_tokens(Args& args, const Tensor& q, const Tensor& k, const Tensor& v,
                const OptionalTensor& p, const Tensor& beta, const Tensor& g,
                std::optional<double> scale, bool before_decay, bool l2norm) {
  args.q = input_view("q", q);
  args.k = input_view("k", k);
  args.v = input_view("v", v);
  args.p = input_view("p", p);
  args.beta = input_view("beta", beta);
  args.g = input_view("g", g);
  args.scale = scale;
  args.read = before_decay ? CombaRead::kBeforeDecay : CombaRead::kAfterDecay;
  args.l2norm = l2norm;
}

/// Runs a call that advances a pool, and returns its output. With `out` it returns an empty tensor,
/// as compilers refuse an operator that writes an argument and has an optional or aliased result.
template <class Args>
Tensor run_in_place(Args& args, const Tensor& v, const OptionalTensor& out) {
  Tensor result = out ? new_float32(v, {0}) : new_like(v);
  args.o = output_view("out", out ? *out : result);
  run_in_torch(args, v);
  return result;
}

/// (N, HV, K, V). With `v_first` it has the strides of a transposed contiguous (N, HV, V, K).
Tensor new_states(const Tensor& tensor, std::int64_t sequences, std::int64_t heads,
                  std::int64_t key_dim, std::int64_t value_dim, bool v_first) {
  const std::array sizes{sequences, heads, key_dim, value_dim};
  if (!v_first) {
    return new_float32(tensor, sizes);
  }
  const std::int64_t head_stride = key_dim * value_dim;
  return new_float32(tensor, sizes, {heads * head_stride, head_stride, 1, key_dim});
}

/// Returns o, and on request the final state.
std::tuple<Tensor, OptionalTensor> comba(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& p, const Tensor& beta,
    const Tensor& g, std::optional<double> scale, bool before_decay, bool l2norm,
    const OptionalTensor& initial_state, bool output_final_state, const OptionalTensor& cu_seqlens,
    bool final_state_v_first, const OptionalTensor& a_log, const OptionalTensor& dt_bias,
    std::optional<double> beta_max, bool invariant) {
  CombaArgs args;
  set_tokens(args, q, k, v, p, beta, g, scale, before_decay, l2norm);
  args.initial_state = input_view("initial_state", initial_state);
  args.cu_seqlens = input_view("cu_seqlens", cu_seqlens);
  args.raw_gates = raw_gates(a_log, dt_bias, beta_max);
  args.invariant = invariant;
  const Tensor o = new_result(v, args.o);
  OptionalTensor final_state;
  if (output_final_state) {
    const std::int64_t sequences =
        cu_seqlens ? std::max<std::int64_t>(args.cu_seqlens->shape[0] - 1, 0) : args.v.shape[0];
    final_state = new_states(v, sequences, args.v.shape[2], args.k.shape[3], args.v.shape[3],
                             final_state_v_first);
    args.final_state = output_view("final_state", *final_state);
  }
  run_in_torch(args, o);
  return {o, final_state};
}

/// Of q, k, v, p, beta, g, the initial state (on request), A_log and dt_bias.
using Gradients = std::tuple<Tensor, Tensor, Tensor, OptionalTensor, Tensor, Tensor, OptionalTensor,
                             OptionalTensor, OptionalTensor>;

Gradients comba_backward(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& p,
                         const Tensor& beta, const Tensor& g, std::optional<double> scale,
                         bool before_decay, bool l2norm, const OptionalTensor& initial_state,
                         const OptionalTensor& cu_seqlens, const Tensor& d_o,
                         const OptionalTensor& d_final_state, bool output_d_initial_state,
                         const OptionalTensor& a_log, const OptionalTensor& dt_bias,
                         std::optional<double> beta_max) {
  CombaBackwardArgs args;
  set_tokens(args, q, k, v, p, beta, g, scale, before_decay, l2norm);
  args.d_o = input_view("d_o", d_o);
  args.initial_state = input_view("initial_state", initial_state);
  args.d_final_state = input_view("d_final_state", d_final_state);
  args.cu_seqlens = input_view("cu_seqlens", cu_seqlens);
  args.raw_gates = raw_gates(a_log, dt_bias, beta_max);
  const Tensor d_q = new_result(q, args.d_q);
  const Tensor d_k = new_result(k, args.d_k);
  const Tensor d_v = new_result(v, args.d_v);
  const Tensor d_beta = new_result(beta, args.d_beta);
  const Tensor d_g = new_result(g, args.d_g);
  const OptionalTensor d_p = new_result(p, args.d_p);
  const OptionalTensor d_initial_state =
      new_result(output_d_initial_state ? initial_state : std::nullopt, args.d_initial_state);
  const OptionalTensor d_a_log = new_result(a_log, args.d_a_log);
  const OptionalTensor d_dt_bias = new_result(dt_bias, args.d_dt_bias);
  run_in_torch(args, d_q);
  return {d_q, d_k, d_v, d_p, d_beta, d_g, d_initial_state, d_a_log, d_dt_bias};
}

Tensor comba_step(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& p,
                  const Tensor& beta, const Tensor& g, std::optional<double> scale,
                  bool before_decay, bool l2norm, const Tensor& state,
                  const OptionalTensor& state_indices, const OptionalTensor& a_log,
                  const OptionalTensor& dt_bias, std::optional<double> beta_max,
                  const OptionalTensor& cu_seqlens, const OptionalTensor& write_indices,
                  const OptionalTensor& out) {
  CombaStepArgs args;
  set_tokens(args, q, k, v, p, beta, g, scale, before_decay, l2norm);
  args.state = output_view("state", state);
  args.state_indices = input_view("state_indices", state_indices);
  args.cu_seqlens = input_view("cu_seqlens", cu_seqlens);
  args.raw_gates = raw_gates(a_log, dt_bias, beta_max);
  args.write_indices = input_view("write_indices", write_indices);
  return run_in_place(args, v, out);
}

Tensor comba_prefill(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& p,
                     const Tensor& beta, const Tensor& g, std::optional<double> scale,
                     bool before_decay, bool l2norm, const Tensor& state,
                     const Tensor& state_indices, const OptionalTensor& a_log,
                     const OptionalTensor& dt_bias, std::optional<double> beta_max,
                     const Tensor& cu_seqlens, const OptionalTensor& has_state,
                     const OptionalTensor& checkpoints, bool invariant, const OptionalTensor& out) {
  CombaPrefillArgs args;
  set_tokens(args, q, k, v, p, beta, g, scale, before_decay, l2norm);
  args.state = output_view("state", state);
  args.state_indices = input_view("state_indices", state_indices);
  args.cu_seqlens = input_view("cu_seqlens", cu_seqlens);
  args.raw_gates = raw_gates(a_log, dt_bias, beta_max);
  args.invariant = invariant;
  args.has_state = input_view("has_state", has_state);
  args.checkpoints = input_view("checkpoints", checkpoints);
  return run_in_place(args, v, out);
}

/// Returns the largest K and V.
std::tuple<std::int64_t, std::int64_t> comba_limits() {
  return {kCombaMaxKeyDim, kCombaMaxValueDim};
}

template <class Library>
void implement(Library& library) {
  library.impl("comba", boxed<comba>);
  library.impl("comba_backward", boxed<comba_backward>);
  library.impl("comba_step", boxed<comba_step>);
  library.impl("comba_prefill", boxed<comba_prefill>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "comba(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor? initial_state, bool output_final_state,"
      " Tensor? cu_seqlens, bool final_state_v_first=False, Tensor? A_log=None,"
      " Tensor? dt_bias=None, float? beta_max=None, bool invariant=False) -> (Tensor, Tensor?)");
  library.def(
      "comba_backward(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor? initial_state, Tensor? cu_seqlens, Tensor d_o,"
      " Tensor? d_final_state, bool output_d_initial_state, Tensor? A_log=None,"
      " Tensor? dt_bias=None, float? beta_max=None)"
      " -> (Tensor, Tensor, Tensor, Tensor?, Tensor, Tensor, Tensor?, Tensor?, Tensor?)");
  library.def(
      "comba_step(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor(a!) state, Tensor? state_indices,"
      " Tensor? A_log=None, Tensor? dt_bias=None, float? beta_max=None, Tensor? cu_seqlens=None,"
      " Tensor? write_indices=None, Tensor(b!)? out=None) -> Tensor");
  library.def(
      "comba_prefill(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor(a!) state, Tensor state_indices, Tensor? A_log,"
      " Tensor? dt_bias, float? beta_max, Tensor cu_seqlens, Tensor? has_state,"
      " Tensor? checkpoints, bool invariant, Tensor(b!)? out) -> Tensor");
  library.def("comba_limits() -> (int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CompositeExplicitAutograd, library) {
  library.impl("comba_limits", boxed<comba_limits>);
}

}  // namespace longwave::binding
