#include "runtime/sequence_checks.h"

#include <unordered_set>

#include "common/sequences.h"
#include "runtime/checks.h"
#include "runtime/host_copy.h"

namespace longwave {

std::int64_t check_sequences(const Argument& tokens, const std::optional<TensorView>& cu_seqlens) {
  const std::int64_t batch = tokens.extent(0);
  if (batch > kMaxTokens || tokens.extent(1) > kMaxTokens) {
    reject(tokens.name(), "B and T of at most 2^30", concat(batch, " and ", tokens.extent(1)));
  }
  if (!cu_seqlens) {
    return batch;
  }
  Argument("cu_seqlens", *cu_seqlens)
      .has_shape("(N + 1)", {kAny})
      .has_width("N + 1", 1, kMaxTokens)
      .is_integer()
      .is_on_device_of(tokens);
  if (batch != 1) {
    reject(tokens.name(), "B = 1 with cu_seqlens", batch);
  }
  return cu_seqlens->shape[0] - 1;
}

void check_slots(const Argument& tokens, std::int64_t sequences,
                 const std::optional<TensorView>& state_indices,
                 const std::optional<TensorView>& has_state) {
  if (state_indices) {
    Argument("state_indices", *state_indices)
        .has_shape(sequences == tokens.extent(0) ? "(B)" : "(N)", {sequences})
        .is_integer()
        .is_on_device_of(tokens);
  }
  if (has_state) {
    Argument("has_state", *has_state)
        .has_shape("(N)", {sequences})
        .has_dtype(DType::kBool)
        .is_on_device_of(tokens);
  }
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
