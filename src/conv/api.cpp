#include "runtime/api.h"

#include "conv/dispatch.h"
#include "longwave/short_conv.h"
#include "runtime/checks.h"
#include "runtime/sequence_checks.h"

namespace longwave {
namespace {

constexpr std::int64_t kMaxChannels = 1 << 22;
/// Keeps the grids within 32 bits, also where most sequences are empty.
constexpr std::int64_t kMaxSequenceChannels = std::int64_t{1} << 36;

/// What both directions take. Returns the number of sequences.
template <class Args>
std::int64_t check_inputs(const Args& args) {
  const Argument x("x", args.x);
  if (args.x.rank != 4) {
    x.has_shape("(B, T, C)", {kAny, kAny, kAny});
  }
  x.is_floating();
  const TensorView groups = conv::grouped(args.x);
  const std::int64_t channels = groups.shape[2] * groups.shape[3];
  if (channels > kMaxChannels) {
    reject("x", "C of at most 2^22", channels);
  }
  Argument("weight", args.weight)
      .has_shape("(C, W)", {channels, kAny})
      .has_width("W", 2, kShortConvMaxWidth)
      .is_floating()
      .is_on_device_of(x);
  if (args.bias) {
    Argument("bias", *args.bias).has_shape("(C)", {channels}).is_floating().is_on_device_of(x);
  }
  const std::int64_t sequences = check_sequences(x, args.cu_seqlens);
  if (sequences * channels > kMaxSequenceChannels) {
    reject("x", "N C of at most 2^36", sequences * channels);
  }
  return sequences;
}

template <class Args>
void check_bounds(const Args& args, const Context& context) {
  if (args.cu_seqlens) {
    check_cu_seqlens_values(*args.cu_seqlens, args.x.shape[1], context);
  }
}

struct ShortConv {
  using Args = ShortConvArgs;
  static constexpr auto on_cpu = conv::forward_on_cpu;
  static constexpr auto on_gpu = conv::forward_on_gpu;
  static TensorView result(const Args& args) { return args.y; }

  static void check(const Args& args) {
    const Argument x("x", args.x);
    const std::int64_t sequences = check_inputs(args);
    Argument("y", args.y).is_like(x);
    if (args.state) {
      Argument("state", *args.state)
          .has_shape(args.wide_state ? "(N, C, W)" : "(N, C, W - 1)",
                     {args.state_indices ? kAny : sequences, args.weight.shape[0],
                      args.weight.shape[1] - (args.wide_state ? 0 : 1)})
          .is_floating()
          .is_on_device_of(x);
    } else if (args.state_indices || args.has_state) {
      reject(args.state_indices ? "state_indices" : "has_state", "none without state", "a tensor");
    }
    check_slots(x, sequences, args.state_indices, args.has_state);
  }

  static void check_values(const Args& args, const Context& context) {
    check_bounds(args, context);
    if (args.state_indices) {
      check_state_index_values(*args.state_indices, args.state->shape[0], context);
    }
  }
};

struct ShortConvBackward {
  using Args = ShortConvBackwardArgs;
  static constexpr auto on_cpu = conv::backward_on_cpu;
  static constexpr auto on_gpu = conv::backward_on_gpu;
  static constexpr auto check_values = check_bounds<Args>;
  /// Without tokens, it is still set to zero.
  static TensorView result(const Args& args) { return args.d_weight; }

  static void check(const Args& args) {
    const Argument x("x", args.x);
    check_inputs(args);
    Argument("d_y", args.d_y).is_like(x);
    Argument("d_x", args.d_x).is_like(x);
    Argument("d_weight", args.d_weight).is_like(Argument("weight", args.weight));
    check_gradient_of("bias", args.bias, "d_bias", args.d_bias);
  }
};

}  // namespace

std::size_t workspace_bytes(const ShortConvArgs& args) {
  return api::workspace_bytes<ShortConv>(args);
}

void run(const ShortConvArgs& args, const Context& context) { api::run<ShortConv>(args, context); }

std::size_t workspace_bytes(const ShortConvBackwardArgs& args) {
  return api::workspace_bytes<ShortConvBackward>(args);
}

void run(const ShortConvBackwardArgs& args, const Context& context) {
  api::run<ShortConvBackward>(args, context);
}

}  // namespace longwave
