// The warpgroups that make T, A and the state's factors.
#pragma once

#include "comba/sm90/layout.cuh"

namespace longwave::comba::sm90 {

/// Waits for a chunk, and returns the norms of the warp's rows. They come before the products, with
/// which they would compete for shared memory; those of Q and P are found while K arrives.
template <class C>
__device__ Norms wait_and_measure(const Params& params, Shared<C>& shared, unsigned chunk,
                                  int first_token) {
  const unsigned slot = shared.keys.slot(chunk);
  Norms norms;
  shared.readers.wait_filled(chunk);
  if constexpr (C::kRecurringMeasures) {
    shared.keys.wait_filled(chunk);
    if (params.l2norm) {
      const auto load = [&](int i) {
        return RowValues::load(shared.norm_slots[slot][i] + first_token);
      };
      shared.norms.wait_filled(chunk);
      norms = {C::kQueries ? load(2) : norms.q, load(0), load(1)};
    }
  } else {
    const auto& keys = shared.key_slots[slot];
    if (params.l2norm && params.has_p) {
      norms.p = lane_squares(keys.p, first_token);
    }
    if (params.l2norm && C::kQueries) {
      norms.q = lane_squares(keys.q, first_token);
    }
    shared.keys.wait_filled(chunk);
    if (params.l2norm) {
      norms.k = lane_squares(keys.k, first_token);
      norms = {reciprocal_norms(norms.q), reciprocal_norms(norms.k),
               reciprocal_norms(params.has_p ? norms.p : norms.k)};
    }
  }
  return norms;
}

template <class C>
__device__ void mix(const Params& params, Shared<C>& shared, const Work& work, int turn, int row) {
  const NamedBarrier warpgroup{1 + turn, kWarpgroupThreads};
#pragma unroll 1
  for (unsigned chunk = turn; chunk < work.chunks(); chunk += C::kMixing) {
    const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
    const Gates& gates = shared.gate_slots[shared.keys.slot(chunk)];
    const unsigned slot = shared.mixers.slot(chunk);

    const Norms norms = wait_and_measure(params, shared, chunk, kBlock * row);
    const RowGates row_gates(gates, kBlock * row);
    const float* key_logs = gates.log_decay;
    if (params.l2norm) {
      store_key_logs(norms.k, row_gates, kBlock * row, shared.scratch[turn]);
      key_logs = shared.scratch[turn].key_logs;
    }
    Accumulator reads[kChunkBlocks];
    Accumulator scores[kChunkBlocks];
    start_abt<Sums::kReplace>(reads, keys.read_keys(params), keys.k);
    if constexpr (C::kQueries) {
      start_abt<Sums::kReplace>(scores, keys.q, keys.k);
    }
    shared.mixers.wait_free(chunk);
    const RowFactors rows = make_factors<typename C::T, C::kPass>(
        row_gates, norms, params, kBlock * row, shared.factor_slots[slot]);
    if (params.l2norm) {
      warpgroup.arrive_and_wait();
    }
    wait_for_products<0>(reads, scores);
    if (C::kQueries && params.odd_scale != 1) {
      scale(scores, params.odd_scale);
    }

    mix_row<C::kPass>(reads, scores, rows, key_logs, gates, row, shared.mixer_slots[slot],
                      shared.scratch[turn].blocks[row], warpgroup);
    fence_for_async_units();
    shared.mixers.filled(chunk).arrive();
  }
}

}  // namespace longwave::comba::sm90
