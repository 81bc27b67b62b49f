#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>

#include "kernel.h"
#include "longwave/short_conv.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

template <class Args>
void set_inputs(Args& args, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                bool silu, const OptionalTensor& cu_seqlens) {
  args.x = input_view("x", x);
  args.weight = input_view("weight", weight);
  args.bias = input_view("bias", bias);
  args.silu = silu;
  args.cu_seqlens = input_view("cu_seqlens", cu_seqlens);
}

Tensor short_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, bool silu,
                  const OptionalTensor& cu_seqlens) {
  ShortConvArgs args;
  set_inputs(args, x, weight, bias, silu, cu_seqlens);
  Tensor y = new_result(x, args.y);
  run_in_torch(args, y);
  return y;
}

Tensor short_conv_step(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, bool silu,
                       const OptionalTensor& cu_seqlens, const Tensor& state, bool wide_state,
                       const OptionalTensor& state_indices, const OptionalTensor& has_state) {
  ShortConvArgs args;
  set_inputs(args, x, weight, bias, silu, cu_seqlens);
  args.state = output_view("state", state);
  args.wide_state = wide_state;
  args.state_indices = input_view("state_indices", state_indices);
  args.has_state = input_view("has_state", has_state);
  Tensor y = new_result(x, args.y);
  run_in_torch(args, y);
  return y;
}

/// Returns the gradients of x, the weight and the bias.
std::tuple<Tensor, Tensor, OptionalTensor> short_conv_backward(
    const Tensor& x, const Tensor& weight, const OptionalTensor& bias, bool silu,
    const OptionalTensor& cu_seqlens, const Tensor& d_y) {
  ShortConvBackwardArgs args;
  set_inputs(args, x, weight, bias, silu, cu_seqlens);
  args.d_y = input_view("d_y", d_y);
  std::tuple gradients{new_result(x, args.d_x), new_result(weight, args.d_weight),
                       new_result(bias, args.d_bias)};
  run_in_torch(args, x);
  return gradients;
}

/// The same without a bias, into slices of larger gradients.
void short_conv_backward_out(const Tensor& x, const Tensor& weight, bool silu,
                             const OptionalTensor& cu_seqlens, const Tensor& d_y, const Tensor& d_x,
                             const Tensor& d_weight) {
  ShortConvBackwardArgs args;
  set_inputs(args, x, weight, std::nullopt, silu, cu_seqlens);
  args.d_y = input_view("d_y", d_y);
  args.d_x = output_view("d_x", d_x);
  args.d_weight = output_view("d_weight", d_weight);
  run_in_torch(args, x);
}

template <class Library>
void implement(Library& library) {
  library.impl("short_conv", boxed<short_conv>);
  library.impl("short_conv_step", boxed<short_conv_step>);
  library.impl("short_conv_backward", boxed<short_conv_backward>);
  library.impl("short_conv_backward_out", boxed<short_conv_backward_out>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "short_conv(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cu_seqlens) -> Tensor");
  library.def(
      "short_conv_step(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cu_seqlens,"
      " Tensor(a!) state, bool wide_state, Tensor? state_indices, Tensor? has_state) -> Tensor");
  library.def(
      "short_conv_backward(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cu_seqlens,"
      " Tensor d_y) -> (Tensor, Tensor, Tensor?)");
  library.def(
      "short_conv_backward_out(Tensor x, Tensor weight, bool silu, Tensor? cu_seqlens, Tensor d_y,"
      " Tensor(a!) d_x, Tensor(b!) d_weight) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }

}  // namespace longwave::binding
