#include "runtime/sequence_checks.h"

#include <unordered_set>

#include "common/sequences.h"
#include "runtime/checks.h"
#include "runtime/host_copy.h"

namespace longwave {

std::int64_t check_sequences(const TensorView& q, const std::optional<TensorView>& cu_seqlens) {
  if (q.shape[0] > kMaxTokens || q.shape[1] > kMaxTokens) {
    reject("q", "B and T of at most 2^30", concat(q.shape[0], " and ", q.shape[1]));
  }
  if (!cu_seqlens) {
    return q.shape[0];
  }
  Argument("cu_seqlens", *cu_seqlens)
      .has_shape("(N + 1)", {kAny})
      .has_width("N + 1", 1, kMaxTokens)
      .is_integer()
      .is_on_device_of(Argument("q", q));
  if (q.shape[0] != 1) {
    reject("q", "B = 1 with cu_seqlens", q.shape[0]);
  }
  return cu_seqlens->shape[0] - 1;
}

void check_state_indices(const TensorView& q, std::int64_t sequences,
                         const TensorView& state_indices) {
  Argument("state_indices", state_indices)
      .has_shape(sequences == q.shape[0] ? "(B)" : "(N)", {sequences})
      .is_integer()
      .is_on_device_of(Argument("q", q));
}

std::int64_t check_cu_seqlens_values(const TensorView& cu_seqlens, std::int64_t tokens,
                                     const Context& context) {
  const HostCopy copy(cu_seqlens, context);
  const Indices bounds(copy.view());
  if (bounds[0] != 0) {
    reject("cu_seqlens[0]", "0", bounds[0]);
  }
  for (std::int64_t i = 1; i < cu_seqlens.shape[0]; ++i) {
    if (bounds[i] < bounds[i - 1] || bounds[i] > tokens) {
      reject(concat("cu_seqlens[", i, "]"),
             concat("a bound in [", bounds[i - 1], ", ", tokens, "]"), bounds[i]);
    }
  }
  return bounds[cu_seqlens.shape[0] - 1];
}

void check_state_index_values(const TensorView& state_indices, std::int64_t slots,
                              const Context& context) {
  const HostCopy copy(state_indices, context);
  const Indices indices(copy.view());
  std::unordered_set<std::int64_t> taken;
  for (std::int64_t b = 0; b < state_indices.shape[0]; ++b) {
    const std::int64_t slot = indices[b];
    if (slot < -1 || slot >= slots) {
      reject(concat("state_indices[", b, "]"), concat("-1 or a slot in [0, ", slots, ")"), slot);
    }
    if (slot != -1 && !taken.insert(slot).second) {
      reject(concat("state_indices[", b, "]"), "a slot of its own", concat(slot, " again"));
    }
  }
}

}  // namespace longwave
