// The warpgroups that make T, A and the state's factors.
#pragma once

#include "comba/sm90/layout.cuh"

namespace longwave::comba::sm90 {

template <class C>
__device__ void mix(const Params& params, Shared<C>& shared, const Work& work, int turn, int row) {
  const NamedBarrier warpgroup{1 + turn, kWarpgroupThreads};
#pragma unroll 1
  for (unsigned chunk = turn; chunk < work.chunks(); chunk += C::kMixing) {
    const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
    const Gates& gates = shared.gate_slots[shared.keys.slot(chunk)];
    const unsigned slot = shared.mixers.slot(chunk);

    shared.keys.wait_filled(chunk);
    const RowGates row_gates(gates, kBlock * row);
    Norms norms;
    const float* key_logs = gates.log_decay;
    if (params.l2norm) {
      // Before the products, with which the loads and shuffles would compete for shared memory.
      norms.k = lane_squares(keys.k, kBlock * row);
      norms.p = lane_squares(keys.read_keys(params), kBlock * row);
      if constexpr (C::kQueries) {
        norms.q = lane_squares(keys.q, kBlock * row);
      }
      finish_norms(norms, row_gates, kBlock * row, shared.scratch[turn]);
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
