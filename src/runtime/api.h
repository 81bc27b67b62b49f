#pragma once

#include <cmath>
#include <cstddef>

#include "common/views.h"
#include "longwave/context.h"
#include "longwave/errors.h"
#include "runtime/checks.h"
#include "runtime/settings.h"

#if LONGWAVE_CUDA
#include "runtime/gpu_call.h"
#endif

// An operator's public functions: check the arguments once, then call a back end. An `Operator`
// has:
//
//     Args                          its argument struct
//     result(args)                  the tensor that is empty when there is no work; `o` if absent
//     check(args)                   shapes, dtypes, devices and limits
//     check_values(args, context)   the contents of tensors; on a GPU only with LONGWAVE_CHECK=1
//     on_cpu(args), on_gpu(args, call)
namespace longwave::api {

template <class Args>
Args with_scale(Args args) {
  if constexpr (requires { args.scale; }) {
    if (!args.scale) {
      args.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(args.q.shape[3])));
    }
  }
  return args;
}

template <class Operator>
TensorView result_of(const typename Operator::Args& args) {
  if constexpr (requires { Operator::result(args); }) {
    return Operator::result(args);
  } else {
    return args.o;
  }
}

[[noreturn]] inline void refuse_gpu() {
  throw Unsupported(
      "This build of Longwave has no GPU kernels: build it again with nvcc on the PATH, or pass "
      "CPU tensors.");
}

template <class Operator>
std::size_t workspace_bytes(const typename Operator::Args& args) {
  Operator::check(args);
  const TensorView result = result_of<Operator>(args);
  if (result.device == kCpu || is_empty(result)) {
    return 0;
  }
#if LONGWAVE_CUDA
  GpuCall call(result.device);
  Operator::on_gpu(with_scale(args), call);
  return call.workspace_bytes();
#else
  refuse_gpu();
#endif
}

template <class Operator>
void run(const typename Operator::Args& args, const Context& context) {
  [[maybe_unused]] const bool check_gpu_values = settings().check_values;
  Operator::check(args);
  const TensorView result = result_of<Operator>(args);
  if (is_empty(result)) {
    return;
  }
  if (result.device == kCpu) {
    Operator::check_values(args, context);
    Operator::on_cpu(with_scale(args));
    return;
  }
#if LONGWAVE_CUDA
  GpuCall call(result.device, context);
  if (check_gpu_values) {
    Operator::check_values(args, context);
  }
  Operator::on_gpu(with_scale(args), call);
  call.submit();
#else
  refuse_gpu();
#endif
}

}  // namespace longwave::api
