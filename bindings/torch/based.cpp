#include "longwave/based.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>

#include "kernel.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

/// Returns o, and on request the final state and the denominators.
std::tuple<Tensor, OptionalTensor, OptionalTensor> based(
    const Tensor& q, const Tensor& k, const Tensor& v, std::optional<double> scale, bool use_norm,
    const OptionalTensor& initial_state, const OptionalTensor& cu_seqlens, bool output_final_state,
    bool output_denominators) {
  BasedArgs args{.q = input_view("q", q),
                 .k = input_view("k", k),
                 .v = input_view("v", v),
                 .o = {},
                 .scale = scale,
                 .use_norm = use_norm,
                 .initial_state = input_view("initial_state", initial_state),
                 .cu_seqlens = input_view("cu_seqlens", cu_seqlens)};
  const auto& shape = args.v.shape;
  const Tensor o = new_like(v);
  args.o = output_view("o", o);
  OptionalTensor final_state;
  if (output_final_state) {
    const std::int64_t sequences =
        cu_seqlens ? std::max<std::int64_t>(args.cu_seqlens->shape[0] - 1, 0) : shape[0];
    final_state =
        new_float32(v, {sequences, shape[2], based_state_rows(args.q.shape[3]), shape[3] + 1});
    args.final_state = output_view("final_state", *final_state);
  }
  OptionalTensor denominators;
  if (output_denominators) {
    denominators = new_float32(v, {shape[0], shape[1], shape[2]});
    args.denominators = output_view("denominators", *denominators);
  }
  run_in_torch(args, o);
  return {o, final_state, denominators};
}

/// Returns the gradients of q, k and v, and on request that of the initial state.
std::tuple<Tensor, Tensor, Tensor, OptionalTensor> based_backward(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& o,
    const OptionalTensor& denominators, const OptionalTensor& initial_state,
    const OptionalTensor& cu_seqlens, std::optional<double> scale, const Tensor& d_o,
    const OptionalTensor& d_final_state, bool output_d_initial_state) {
  const Tensor d_q = new_like(q);
  const Tensor d_k = new_like(k);
  const Tensor d_v = new_like(v);
  BasedBackwardArgs args{.q = input_view("q", q),
                         .k = input_view("k", k),
                         .v = input_view("v", v),
                         .o = input_view("o", o),
                         .d_o = input_view("d_o", d_o),
                         .d_q = output_view("d_q", d_q),
                         .d_k = output_view("d_k", d_k),
                         .d_v = output_view("d_v", d_v),
                         .scale = scale,
                         .denominators = input_view("denominators", denominators),
                         .initial_state = input_view("initial_state", initial_state),
                         .d_final_state = input_view("d_final_state", d_final_state),
                         .cu_seqlens = input_view("cu_seqlens", cu_seqlens)};
  OptionalTensor d_initial_state;
  if (initial_state && output_d_initial_state) {
    d_initial_state = new_like(*initial_state);
    args.d_initial_state = output_view("d_initial_state", *d_initial_state);
  }
  run_in_torch(args, d_q);
  return {d_q, d_k, d_v, d_initial_state};
}

Tensor based_step(const Tensor& q, const Tensor& k, const Tensor& v, std::optional<double> scale,
                  bool use_norm, const Tensor& state, const OptionalTensor& state_indices) {
  BasedStepArgs args{.q = input_view("q", q),
                     .k = input_view("k", k),
                     .v = input_view("v", v),
                     .o = {},
                     .scale = scale,
                     .use_norm = use_norm,
                     .state = output_view("state", state),
                     .state_indices = input_view("state_indices", state_indices)};
  Tensor o = new_like(v);
  args.o = output_view("o", o);
  run_in_torch(args, o);
  return o;
}

/// Returns the largest K and V of a call without a state.
std::tuple<std::int64_t, std::int64_t> based_limits() {
  return {kBasedMaxKeyDim, kBasedMaxValueDim};
}

template <class Library>
void implement(Library& library) {
  library.impl("based", boxed<based>);
  library.impl("based_backward", boxed<based_backward>);
  library.impl("based_step", boxed<based_step>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "based(Tensor q, Tensor k, Tensor v, float? scale, bool use_norm, Tensor? initial_state,"
      " Tensor? cu_seqlens, bool output_final_state, bool output_denominators)"
      " -> (Tensor, Tensor?, Tensor?)");
  library.def(
      "based_backward(Tensor q, Tensor k, Tensor v, Tensor o, Tensor? denominators,"
      " Tensor? initial_state, Tensor? cu_seqlens, float? scale, Tensor d_o, Tensor? d_final_state,"
      " bool output_d_initial_state) -> (Tensor, Tensor, Tensor, Tensor?)");
  library.def(
      "based_step(Tensor q, Tensor k, Tensor v, float? scale, bool use_norm, Tensor(a!) state,"
      " Tensor? state_indices) -> Tensor");
  library.def("based_limits() -> (int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CompositeExplicitAutograd, library) {
  library.impl("based_limits", boxed<based_limits>);
}

}  // namespace longwave::binding
