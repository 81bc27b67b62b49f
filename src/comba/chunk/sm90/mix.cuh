// The warpgroups that make T, A and the state's factors.
#pragma once

#include "comba/chunk/sm90/traits.cuh"

namespace longwave::comba::sm90 {

/// What a mixing warp knows of its rows of a chunk.
struct Rows {
  RowGates gates;
  Norms norms;
};

/// Waits for a chunk. Norms come before the products, with which they would compete for shared
/// memory; those of Q and P are found while K arrives.
template <class C>
__device__ Rows wait_for_rows(const Params& params, Shared<C>& shared, unsigned chunk,
                              int first_token) {
  const unsigned slot = shared.keys.stage(chunk);
  const auto& keys = shared.key_slots[slot];
  const bool measures = params.l2norm && !C::kNormsInStateGroups;
  Norms norms;
  shared.readers.consumer_wait(chunk);
  if (measures && params.has_p) {
    norms.p = row_squares(keys.p, first_token);
  }
  if (measures && C::kQueries) {
    norms.q = row_squares(keys.q, first_token);
  }
  shared.keys.consumer_wait(chunk);
  const RowGates gates(shared.gate_slots[slot], first_token);
  if (measures) {
    norms.k = row_squares(keys.k, first_token);
    if (!params.has_p) {
      norms.p = norms.k;
    }
    norms = {reciprocal_norms(norms.q), reciprocal_norms(norms.k), reciprocal_norms(norms.p)};
  }
  if constexpr (C::kNormsInStateGroups) {
    if (params.l2norm) {
      const auto load = [&](int i) {
        return RowValues::load(shared.norm_slots[slot][i] + first_token);
      };
      shared.norms.consumer_wait(chunk);
      norms = {C::kQueries ? load(2) : norms.q, load(0), load(1)};
    }
  }
  return {gates, norms};
}

template <class C>
__device__ void mix(const Params& params, Shared<C>& shared, const WorkItem& work, int turn,
                    int row) {
  const NamedBarrier warpgroup{1 + turn, kWarpgroupThreads};
#pragma unroll 1
  for (unsigned chunk = turn; chunk < work.chunks(); chunk += C::kWyGroups) {
    const auto& keys = shared.key_slots[shared.keys.stage(chunk)];
    const Gates& gates = shared.gate_slots[shared.keys.stage(chunk)];
    const unsigned slot = shared.wy.stage(chunk);

    const auto [row_gates, norms] = wait_for_rows(params, shared, chunk, kFrag * row);
    const float* key_logs = gates.log_decay;
    if (params.l2norm) {
      store_key_logs(norms.k, row_gates, kFrag * row, shared.scratch[turn]);
      key_logs = shared.scratch[turn].key_logs;
    }
    Accumulator reads[kChunkFrags];
    Accumulator scores[kChunkFrags];
    gemm_abt<Acc::kZeroInit>(Arch{}, reads, keys.read_keys(params), keys.k);
    if constexpr (C::kQueries) {
      gemm_abt<Acc::kZeroInit>(Arch{}, scores, keys.q, keys.k);
    }
    shared.wy.producer_acquire(chunk);
    const RowFactors rows = make_factors<typename C::T, C::kPass>(
        row_gates, norms, params, kFrag * row, shared.factor_slots[slot]);
    if (params.l2norm) {
      warpgroup.arrive_and_wait();
    }
    gemm_wait<0>(Arch{}, reads, scores);
    if (C::kQueries && params.outer_scale != 1) {
      scale(scores, params.outer_scale);
    }

    wy_transform<C::kPass>(reads, scores, rows, key_logs, gates, row, shared.mixer_slots[slot],
                           shared.scratch[turn].blocks[row], warpgroup);
    fence_proxy_async(Arch{});
    shared.wy.producer_commit(chunk);
  }
}

}  // namespace longwave::comba::sm90
