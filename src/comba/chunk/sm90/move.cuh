// The warps that move a block's inputs and outputs.
#pragma once

#include "comba/chunk/sm90/traits.cuh"

namespace longwave::comba::sm90 {

__device__ inline TileOrigin origin_of(const Params& params, const Span& tokens, int head,
                                       int column) {
  if (params.states.segments.sequences.packed()) {
    return varlen_origin(tokens.first, tokens.length, head, column);
  }
  return {.batch = tokens.batch, .token = tokens.first, .head = head, .column = column};
}

/// One thread's work.
template <class C>
__device__ void load_keys(const Params& params, Shared<C>& shared, const WorkItem& work) {
  const int head = work.head / params.heads_per_key;
#pragma unroll 1
  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    const TileOrigin origin = origin_of(params, work.tokens(chunk), head, 0);
    auto& slot = shared.key_slots[shared.keys.stage(chunk)];
    const auto for_each_reader = [&](auto move) {
      if (params.has_p) {
        move(slot.p, params.p);
      }
      if constexpr (C::kQueries) {
        move(slot.q, params.q);
      }
    };
    if constexpr (C::kKeyStages == 3 && C::kWyGroups == 2) {
      // Here alone a slot is free only shortly before it is needed, so the way from DRAM is begun
      // without it. Where memory is the limit, that costs more than it gains.
      for_each_reader([&](auto& tile, const CUtensorMap& map) { tma_prefetch(tile, map, origin); });
      tma_prefetch(slot.k, params.k, origin);
    }
    MBarrier& filled = shared.readers.full(chunk);
    shared.readers.producer_acquire(chunk);
    arrive_and_expect_tx(filled, (params.has_p + C::kQueries) * sizeof(slot.k));
    for_each_reader(
        [&](auto& tile, const CUtensorMap& map) { tma_load(tile, map, origin, filled); });
    shared.keys.producer_acquire(chunk);
    arrive_and_expect_tx(shared.keys.full(chunk), sizeof(slot.k));
    tma_load(slot.k, params.k, origin, shared.keys.full(chunk));
  }
}

/// One thread's work. A slot is refilled with V once the O that replaced the last one is stored.
template <class C>
__device__ void move_values(const Params& params, Shared<C>& shared, const WorkItem& work) {
  const auto origin = [&](unsigned chunk, int group) {
    return origin_of(params, work.tokens(chunk), work.head,
                     work.first_column + group * kWarpgroupRows);
  };
#pragma unroll 1
  for (unsigned chunk = 0; chunk < work.chunks() + C::kValueStages; ++chunk) {
    auto& slot = shared.value_slots[shared.values.stage(chunk)];
    for (int group = 0; group < C::kStateGroups && chunk < work.chunks() && C::kValueStages < 3;
         ++group) {
      tma_prefetch(slot[group], params.v, origin(chunk, group));
    }
    shared.values.producer_acquire(chunk);
    if (has_results(C::kPass) && chunk >= C::kValueStages) {
      for (int group = 0; group < C::kStateGroups; ++group) {
        tma_store(slot[group], params.o, origin(chunk - C::kValueStages, group));
      }
    }
    if (chunk < work.chunks()) {
      arrive_and_expect_tx(shared.values.full(chunk), sizeof(slot));
      for (int group = 0; group < C::kStateGroups; ++group) {
        tma_load(slot[group], params.v, origin(chunk, group), shared.values.full(chunk));
      }
    }
  }
}

/// One thread's work, in the place of the recurring warps.
template <class C>
__device__ void store_prepared(Shared<C>& shared, const WorkItem& work) {
#pragma unroll 1
  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    const unsigned slot = shared.wy.stage(chunk);
    shared.wy.consumer_wait(chunk);
    shared.readers.consumer_release(chunk);
    shared.keys.consumer_release(chunk);
    bulk_store(&work.prepared[chunk].wy, shared.mixer_slots[slot]);
    bulk_store(&work.prepared[chunk].factors, shared.factor_slots[slot]);
    bulk_store_wait();
    shared.wy.consumer_release(chunk);
  }
}

/// One thread's work, in the place of the mixing warps.
template <class C>
__device__ void load_prepared(Shared<C>& shared, const WorkItem& work) {
#pragma unroll 1
  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    const unsigned slot = shared.wy.stage(chunk);
    MBarrier& filled = shared.wy.full(chunk);
    const PreparedWy& prepared = work.prepared[work.chunk_at(chunk)];
    bulk_prefetch(prepared);
    shared.wy.producer_acquire(chunk);
    arrive_and_expect_tx(filled, sizeof(shared.mixer_slots[0]) + sizeof(StateFactors));
    bulk_load(shared.factor_slots[slot], &prepared.factors, filled);
    bulk_load(shared.mixer_slots[slot], &prepared.wy, filled);
  }
}

/// One warp's work.
template <class C>
__device__ void sum_gates(const Params& params, Shared<C>& shared, const WorkItem& work, int turn) {
#pragma unroll 1
  for (unsigned chunk = turn; chunk < work.chunks(); chunk += kGateWarps) {
    LaneGates gates;
    gates.load<typename C::T>(params.g, params.beta, work.tokens(chunk), work.head);
    shared.keys.producer_acquire(chunk);
    gates.store(shared.gate_slots[shared.keys.stage(chunk)], params.before_decay);
    shared.keys.producer_commit(chunk);
  }
}

}  // namespace longwave::comba::sm90
