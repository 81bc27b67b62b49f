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

CombaRead read_order(bool before_decay) {
  return before_decay ? CombaRead::kBeforeDecay : CombaRead::kAfterDecay;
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
std::tuple<Tensor, OptionalTensor> comba(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const OptionalTensor& p, const Tensor& beta,
                                         const Tensor& g, std::optional<double> scale,
                                         bool before_decay, bool l2norm,
                                         const OptionalTensor& initial_state,
                                         bool output_final_state, const OptionalTensor& cu_seqlens,
                                         bool final_state_v_first) {
  CombaArgs args{.q = input_view("q", q),
                 .k = input_view("k", k),
                 .v = input_view("v", v),
                 .p = input_view("p", p),
                 .beta = input_view("beta", beta),
                 .g = input_view("g", g),
                 .o = {},
                 .scale = scale,
                 .read = read_order(before_decay),
                 .l2norm = l2norm,
                 .initial_state = input_view("initial_state", initial_state),
                 .cu_seqlens = input_view("cu_seqlens", cu_seqlens)};
  const Tensor o = new_like(v);
  args.o = output_view("o", o);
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

/// Returns the gradients of q, k, v, p, beta and g, and on request that of the initial state.
std::tuple<Tensor, Tensor, Tensor, OptionalTensor, Tensor, Tensor, OptionalTensor> comba_backward(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& p, const Tensor& beta,
    const Tensor& g, std::optional<double> scale, bool before_decay, bool l2norm,
    const OptionalTensor& initial_state, const OptionalTensor& cu_seqlens, const Tensor& d_o,
    const OptionalTensor& d_final_state, bool output_d_initial_state) {
  const Tensor d_q = new_like(q);
  const Tensor d_k = new_like(k);
  const Tensor d_v = new_like(v);
  const Tensor d_beta = new_like(beta);
  const Tensor d_g = new_like(g);
  CombaBackwardArgs args{.q = input_view("q", q),
                         .k = input_view("k", k),
                         .v = input_view("v", v),
                         .p = input_view("p", p),
                         .beta = input_view("beta", beta),
                         .g = input_view("g", g),
                         .d_o = input_view("d_o", d_o),
                         .d_q = output_view("d_q", d_q),
                         .d_k = output_view("d_k", d_k),
                         .d_v = output_view("d_v", d_v),
                         .d_beta = output_view("d_beta", d_beta),
                         .d_g = output_view("d_g", d_g),
                         .scale = scale,
                         .read = read_order(before_decay),
                         .l2norm = l2norm,
                         .initial_state = input_view("initial_state", initial_state),
                         .d_final_state = input_view("d_final_state", d_final_state),
                         .cu_seqlens = input_view("cu_seqlens", cu_seqlens)};
  OptionalTensor d_p;
  if (p) {
    d_p = new_like(*p);
    args.d_p = output_view("d_p", *d_p);
  }
  OptionalTensor d_initial_state;
  if (initial_state && output_d_initial_state) {
    d_initial_state = new_like(*initial_state);
    args.d_initial_state = output_view("d_initial_state", *d_initial_state);
  }
  run_in_torch(args, d_q);
  return {d_q, d_k, d_v, d_p, d_beta, d_g, d_initial_state};
}

Tensor comba_step(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& p,
                  const Tensor& beta, const Tensor& g, std::optional<double> scale,
                  bool before_decay, bool l2norm, const Tensor& state,
                  const OptionalTensor& state_indices) {
  CombaStepArgs args{.q = input_view("q", q),
                     .k = input_view("k", k),
                     .v = input_view("v", v),
                     .p = input_view("p", p),
                     .beta = input_view("beta", beta),
                     .g = input_view("g", g),
                     .o = {},
                     .scale = scale,
                     .read = read_order(before_decay),
                     .l2norm = l2norm,
                     .state = output_view("state", state),
                     .state_indices = input_view("state_indices", state_indices)};
  Tensor o = new_like(v);
  args.o = output_view("o", o);
  run_in_torch(args, o);
  return o;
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
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "comba(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor? initial_state, bool output_final_state,"
      " Tensor? cu_seqlens, bool final_state_v_first=False) -> (Tensor, Tensor?)");
  library.def(
      "comba_backward(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor? initial_state, Tensor? cu_seqlens, Tensor d_o,"
      " Tensor? d_final_state, bool output_d_initial_state)"
      " -> (Tensor, Tensor, Tensor, Tensor?, Tensor, Tensor, Tensor?)");
  library.def(
      "comba_step(Tensor q, Tensor k, Tensor v, Tensor? p, Tensor beta, Tensor g, float? scale,"
      " bool before_decay, bool l2norm, Tensor(a!) state, Tensor? state_indices) -> Tensor");
  library.def("comba_limits() -> (int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CompositeExplicitAutograd, library) {
  library.impl("comba_limits", boxed<comba_limits>);
}

}  // namespace longwave::binding
