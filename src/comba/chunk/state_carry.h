// Which chunk states the recompute pass stores, and which Hopper's gradient kernel carries.
//
// That kernel takes the value heads of a key head in turn, and has room for one state. It can
// update that state to the next chunk's. So it claims a group of consecutive chunks, and starts
// each with the head that ended the one before. With two heads, and carried states in brackets:
//
//     chunk    0      1        2        3
//     heads    0 1    [1] 0    [0] 1    [1] 0
#pragma once

#include <cstdint>

#include "comba/plan.h"

namespace longwave::comba {

struct StateCarry {
  /// A carried state is rounded after each chunk, and longer groups save little more.
  static constexpr int kMostLogChunks = 2;
  static constexpr int kMostHeadsPerKey = 4;

  int heads_per_key;
  int log_chunks = 0;  ///< of a group; with none, every state is stored

  [[nodiscard]] constexpr int chunks() const { return 1 << log_chunks; }
  /// The states that a group stores for each key head.
  [[nodiscard]] constexpr int stored() const { return (heads_per_key - 1) * chunks() + 1; }

  /// Of the key head's value heads, the one that has this turn in a chunk of the group.
  [[nodiscard]] constexpr int head_at(int chunk, int turn) const {
    return (turn + chunk * (heads_per_key - 1)) % heads_per_key;
  }

  /// A state's place among those of all heads that its group stores; negative if it is carried.
  [[nodiscard]] constexpr int place(int chunk, int head) const {
    const int turn = (head + chunk) % heads_per_key;
    return chunk > 0 && turn == 0
               ? -1
               : head / heads_per_key * stored() + chunk * (heads_per_key - 1) + turn;
  }
};

/// Longer groups move fewer states, but fill the gradient kernel's last wave less evenly. And each
/// of `packed_sequences` reserves a spare group, which must not make the workspace grow.
constexpr StateCarry choose_state_carry(const Problem& problem, int heads_per_key,
                                        int packed_sequences) {
  const auto reserved = [&](const StateCarry& carry) {
    return (ceil_div(problem.chunks, carry.chunks()) + packed_sequences) * carry.stored();
  };
  // In tiles of 64 by 128: what that kernel moves, in whole waves, and the states that are stored.
  const auto cost = [&](const StateCarry& carry) {
    const std::int64_t groups =
        problem.heads / heads_per_key * ceil_div(problem.chunks, carry.chunks());
    const std::int64_t waves = ceil_div(groups, problem.multiprocessors);
    const int states = 2 * carry.stored();
    return waves * problem.multiprocessors * (carry.chunks() * (5 * heads_per_key + 5) + states) +
           groups * states;
  };
  const StateCarry none{heads_per_key};
  StateCarry best = none;
  const bool can_carry = problem.value_dim <= 128 && heads_per_key <= StateCarry::kMostHeadsPerKey;
  for (int log = 1; can_carry && log <= StateCarry::kMostLogChunks; ++log) {
    const StateCarry carry{heads_per_key, log};
    best = cost(carry) < cost(best) && reserved(carry) <= reserved(none) ? carry : best;
  }
  return best;
}

}  // namespace longwave::comba
