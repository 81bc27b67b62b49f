#include "runtime/api.h"

#include "longwave/gated_rms_norm.h"
#include "norm/dispatch.h"
#include "norm/plan.h"
#include "runtime/checks.h"

namespace longwave {
namespace {

constexpr std::int64_t kMaxWidth = 1 << 22;

template <class Args>
void check_inputs(const Args& args) {
  const Argument x("x", args.x);
  if (args.x.rank == 0) {
    reject("x", "shape (..., D)", "()");
  }
  x.has_width("D", 0, kMaxWidth).is_floating();
  if (norm::count_rows(args.x) > norm::kMaxRows) {
    reject("x", "at most 2^30 rows", norm::count_rows(args.x));
  }
  Argument("gate", args.gate).is_like(x);
  Argument("weight", args.weight)
      .has_shape("(D)", {shape_of(args.x).back()})
      .is_floating()
      .is_on_device_of(x);
  if (!(args.eps >= 0)) {
    reject("eps", "0 or more", args.eps);
  }
}

struct NormOperator {
  static void check_values(const auto& /*args*/, const Context& /*context*/) {}
};

struct GatedRmsNorm : NormOperator {
  using Args = GatedRmsNormArgs;
  static constexpr auto on_cpu = norm::forward_on_cpu;
  static constexpr auto on_gpu = norm::forward_on_gpu;
  static TensorView result(const Args& args) { return args.y; }

  static void check(const Args& args) {
    check_inputs(args);
    Argument("y", args.y).is_like(Argument("x", args.x));
  }
};

struct GatedRmsNormBackward : NormOperator {
  using Args = GatedRmsNormBackwardArgs;
  static constexpr auto on_cpu = norm::backward_on_cpu;
  static constexpr auto on_gpu = norm::backward_on_gpu;
  /// Without rows, it is still set to zero.
  static TensorView result(const Args& args) { return args.d_weight; }

  static void check(const Args& args) {
    const Argument x("x", args.x);
    check_inputs(args);
    Argument("d_y", args.d_y).is_like(x);
    Argument("d_x", args.d_x).is_like(x);
    Argument("d_gate", args.d_gate).is_like(x);
    Argument("d_weight", args.d_weight).is_like(Argument("weight", args.weight));
  }
};

}  // namespace

std::size_t workspace_bytes(const GatedRmsNormArgs& args) {
  return api::workspace_bytes<GatedRmsNorm>(args);
}

void run(const GatedRmsNormArgs& args, const Context& context) {
  api::run<GatedRmsNorm>(args, context);
}

std::size_t workspace_bytes(const GatedRmsNormBackwardArgs& args) {
  return api::workspace_bytes<GatedRmsNormBackward>(args);
}

void run(const GatedRmsNormBackwardArgs& args, const Context& context) {
  api::run<GatedRmsNormBackward>(args, context);
}

}  // namespace longwave
