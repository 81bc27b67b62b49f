// Checks of the arguments that tell a recurrent operator where its sequences and states lie.
#pragma once

#include <cstdint>
#include <optional>

#include "longwave/context.h"
#include "longwave/tensor.h"
#include "runtime/checks.h"

namespace longwave {

/// Returns N, the number of sequences in `tokens` (B, T, ...).
std::int64_t check_sequences(const Argument& tokens, const std::optional<TensorView>& cu_seqlens);
void check_slots(const Argument& tokens, std::int64_t sequences,
                 const std::optional<TensorView>& state_indices,
                 const std::optional<TensorView>& has_state = {});

/// The bounds rise from 0 to at most `tokens`. Returns the last.
std::int64_t check_cu_seqlens_values(const TensorView& cu_seqlens, std::int64_t tokens,
                                     const Context& context);
/// Each index is -1, or one of the `slots` that no other index names.
void check_state_index_values(const TensorView& state_indices, std::int64_t slots,
                              const Context& context);

}  // namespace longwave
