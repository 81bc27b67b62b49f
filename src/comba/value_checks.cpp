#include "comba/value_checks.h"

#include <cmath>
#include <optional>
#include <unordered_map>

#include "comba/checkpoints.h"
#include "comba/plan.h"
#include "cpu/elements.h"
#include "runtime/checks.h"
#include "runtime/host_copy.h"
#include "runtime/sequence_checks.h"
#include "runtime/settings.h"

namespace longwave::comba {
namespace {

template <class Args>
void check_bounds_and_gates(const Args& args, const Context& context) {
  TensorView g = args.g;
  if (args.cu_seqlens) {
    g.shape[1] = check_cu_seqlens_values(*args.cu_seqlens, args.q.shape[1], context);
  }
  if (!settings().check_values || args.raw_gates.a_log) {
    return;
  }
  const HostCopy copy(g, context);
  for (std::int64_t b = 0; b < g.shape[0]; ++b) {
    for (std::int64_t t = 0; t < g.shape[1]; ++t) {
      for (std::int64_t h = 0; h < g.shape[2]; ++h) {
        const float gate = load(at(copy.view(), b, t, h));
        if (gate > 0 || std::isnan(gate)) {
          reject(concat("g[", b, ", ", t, ", ", h, "]"), "a log gate in [-inf, 0]", gate);
        }
      }
    }
  }
}

/// The slots that a call writes besides its sequences' own. Blocks run in any order, so each may
/// be written once, and by no sequence but one that reads it.
class ExtraWrites {
 public:
  ExtraWrites(const Sequences& sequences, const Slots& slots) : pool_slots_(slots.count) {
    for (int sequence = 0; sequence < sequences.count; ++sequence) {
      users_[slots[sequence]] = sequence;
    }
  }

  /// `reader` is the sequence whose own slot this may be, if any.
  template <class Name>
  void add(std::int64_t slot, std::optional<int> reader, Name name) {
    if (slot < 0 || slot >= pool_slots_) {
      reject(name(), concat("-1 or a slot in [0, ", pool_slots_, ")"), slot);
    }
    if (const auto user = users_.find(slot); user != users_.end() && user->second != reader) {
      reject(name(), "a slot that the call uses for nothing else", concat(slot, " again"));
    }
    users_[slot] = kWritten;
  }

 private:
  static constexpr int kWritten = -1;

  std::int64_t pool_slots_;
  std::unordered_map<std::int64_t, int> users_;
};

void check_write_indices(const TensorView& indices, const Sequences& sequences,
                         const Slots& slots) {
  ExtraWrites writes(sequences, slots);
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    const Span span = sequences[sequence];
    for (int t = span.first; slots[sequence] >= 0 && t < span.first + span.length; ++t) {
      if (const std::int64_t slot = Indices(at(indices, span.batch))[t]; slot != -1) {
        writes.add(slot, sequence,
                   [&] { return concat("write_indices[", span.batch, ", ", t, "]"); });
      }
    }
  }
}

void check_checkpoints(const Checkpoints& rows, const Sequences& sequences, const Slots& slots) {
  ExtraWrites writes(sequences, slots);
  for (int row = 0; row < rows.count; ++row) {
    if (rows.slots[row] == -1) {
      continue;
    }
    const auto name = [&] { return concat("checkpoints[", row, "]"); };
    writes.add(rows.slots[row], std::nullopt, name);
    const std::int64_t end = rows.ends[row];
    if (row > 0 && end < rows.end(row - 1)) {
      reject(name(), "rows sorted by their ends, with padding last", concat("an end of ", end));
    }
    const bool is_inside = end > 0 && end <= sequences.tail().first;
    if (!is_inside ||
        (end - sequences[sequences.find(0, static_cast<int>(end) - 1)].first) % kChunk != 0) {
      reject(name(), concat("an end a positive multiple of ", kChunk, " past its sequence's start"),
             end);
    }
  }
}

}  // namespace

void check_values(const Forward& args, const Context& context) {
  check_bounds_and_gates(args, context);
  if (args.state_indices) {
    check_state_index_values(*args.state_indices, args.slots().count, context);
  }
  if (!args.write_indices && !args.checkpoints) {
    return;
  }
  const HostCopy bounds(args.cu_seqlens, context), indices(args.state_indices, context);
  const Sequences sequences(args.v, bounds.optional_view());
  const Slots slots(indices.optional_view(), std::nullopt, args.slots().count);
  if (args.write_indices) {
    check_write_indices(HostCopy(*args.write_indices, context).view(), sequences, slots);
  }
  if (args.checkpoints) {
    const HostCopy rows(*args.checkpoints, context);
    check_checkpoints(Checkpoints(rows.view()), sequences, slots);
  }
}

void check_values(const CombaBackwardArgs& args, const Context& context) {
  check_bounds_and_gates(args, context);
}

}  // namespace longwave::comba
