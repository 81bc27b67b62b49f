#include "longwave/comba.h"

#include <cmath>

#include "comba/backends.h"
#include "runtime/checks.h"
#include "runtime/dispatch.h"
#include "runtime/elements.h"
#include "runtime/host_copy.h"
#include "runtime/settings.h"

namespace longwave {
namespace {

constexpr std::int64_t kMaxKeyDim = 256;
constexpr std::int64_t kMaxValueDim = 512;

struct Comba {
  using Args = CombaArgs;
  static constexpr auto on_cpu = comba::run_on_cpu;
  static constexpr auto on_gpu = comba::run_on_gpu;

  static void check(const Args& args) {
    const Argument q("q", args.q);
    const Argument v("v", args.v);
    const std::int64_t batch = args.q.shape[0];
    const std::int64_t tokens = args.q.shape[1];
    const std::int64_t key_heads = args.q.shape[2];
    const std::int64_t value_heads = args.v.shape[2];

    q.has_shape("(B, T, H, K)", {kAny, kAny, kAny, kAny})
        .has_width("K", 1, kMaxKeyDim)
        .is_floating();
    Argument("k", args.k).is_like(q);
    Argument("p", args.p.value_or(args.k)).is_like(q);
    v.has_shape("(B, T, HV, V)", {batch, tokens, kAny, kAny})
        .has_width("V", 0, kMaxValueDim)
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
  }

  static void check_values(const Args& args, const Context& context) {
    if (!settings().check_values) {
      return;
    }
    const HostCopy g(args.g, context);
    for (std::int64_t b = 0; b < args.g.shape[0]; ++b) {
      for (std::int64_t t = 0; t < args.g.shape[1]; ++t) {
        for (std::int64_t h = 0; h < args.g.shape[2]; ++h) {
          const float gate = load(at(g.view(), b, t, h));
          if (gate > 0 || std::isnan(gate)) {
            reject(concat("g[", b, ", ", t, ", ", h, "]"), "a log gate in [-inf, 0]", gate);
          }
        }
      }
    }
  }
};

}  // namespace

std::size_t workspace_bytes(const CombaArgs& args) {
  return dispatch::workspace_bytes<Comba>(args);
}

void run(const CombaArgs& args, const Context& context) { dispatch::run<Comba>(args, context); }

}  // namespace longwave
