#include <torch/csrc/stable/library.h>

#include <tuple>

#include "kernel.h"
#include "longwave/gated_rms_norm.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

template <class Args>
void set_inputs(Args& args, const Tensor& x, const Tensor& gate, const Tensor& weight, double eps,
                bool silu) {
  args.x = input_view("x", x);
  args.gate = input_view("gate", gate);
  args.weight = input_view("weight", weight);
  args.eps = static_cast<float>(eps);
  args.activation = silu ? NormGate::kSilu : NormGate::kSigmoid;
}

Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, double eps,
                      bool silu) {
  GatedRmsNormArgs args;
  set_inputs(args, x, gate, weight, eps, silu);
  Tensor y = new_result(x, args.y);
  run_in_torch(args, y);
  return y;
}

/// Returns the gradients of x and the weight. The gate's may be a slice of a larger one.
std::tuple<Tensor, Tensor> gated_rms_norm_backward_out(const Tensor& x, const Tensor& gate,
                                                       const Tensor& weight, double eps, bool silu,
                                                       const Tensor& d_y, const Tensor& d_gate) {
  GatedRmsNormBackwardArgs args;
  set_inputs(args, x, gate, weight, eps, silu);
  args.d_y = input_view("d_y", d_y);
  args.d_gate = output_view("d_gate", d_gate);
  std::tuple gradients{new_result(x, args.d_x), new_result(weight, args.d_weight)};
  run_in_torch(args, x);
  return gradients;
}

std::tuple<Tensor, Tensor, Tensor> gated_rms_norm_backward(const Tensor& x, const Tensor& gate,
                                                           const Tensor& weight, double eps,
                                                           bool silu, const Tensor& d_y) {
  input_view("gate", gate);
  const Tensor d_gate = new_like(gate);
  const auto [d_x, d_weight] = gated_rms_norm_backward_out(x, gate, weight, eps, silu, d_y, d_gate);
  return {d_x, d_gate, d_weight};
}

template <class Library>
void implement(Library& library) {
  library.impl("gated_rms_norm", boxed<gated_rms_norm>);
  library.impl("gated_rms_norm_backward", boxed<gated_rms_norm_backward>);
  library.impl("gated_rms_norm_backward_out", boxed<gated_rms_norm_backward_out>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps, bool silu) -> Tensor");
  library.def(
      "gated_rms_norm_backward(Tensor x, Tensor gate, Tensor weight, float eps, bool silu,"
      " Tensor d_y) -> (Tensor, Tensor, Tensor)");
  library.def(
      "gated_rms_norm_backward_out(Tensor x, Tensor gate, Tensor weight, float eps, bool silu,"
      " Tensor d_y, Tensor(a!) d_gate) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }

}  // namespace longwave::binding
