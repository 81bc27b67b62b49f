#include "longwave/based.h"

#include "based/backends.h"
#include "runtime/checks.h"
#include "runtime/dispatch.h"

namespace longwave {
namespace {

constexpr std::int64_t kMaxKeyDim = 128;
constexpr std::int64_t kMaxValueDim = 256;

struct Based {
  using Args = BasedArgs;
  static constexpr auto on_cpu = based::run_on_cpu;
  static constexpr auto on_gpu = based::run_on_gpu;

  static void check(const Args& args) {
    const Argument q("q", args.q);
    const Argument v("v", args.v);

    q.has_shape("(B, T, H, K)", {kAny, kAny, kAny, kAny})
        .has_width("K", 1, kMaxKeyDim)
        .is_floating();
    Argument("k", args.k).is_like(q);
    v.has_shape("(B, T, H, V)", {args.q.shape[0], args.q.shape[1], args.q.shape[2], kAny})
        .has_width("V", 0, kMaxValueDim)
        .has_dtype_of(q)
        .is_on_device_of(q);
    Argument("o", args.o).is_like(v);
  }

  /// Based has no gates or indices: all values are valid.
  static void check_values(const Args& /*args*/, const Context& /*context*/) {}
};

}  // namespace

std::size_t workspace_bytes(const BasedArgs& args) {
  return dispatch::workspace_bytes<Based>(args);
}

void run(const BasedArgs& args, const Context& context) { dispatch::run<Based>(args, context); }

}  // namespace longwave
