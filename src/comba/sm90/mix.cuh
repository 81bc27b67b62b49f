// The warpgroups that make T, A and the state's factors. Warp r has their block row r.
#pragma once

#include "comba/inverse.cuh"
#include "comba/l2norm.cuh"
#include "comba/sm90/layout.cuh"
#include "device/sync.cuh"

namespace longwave::comba::sm90 {

/// Reciprocal norms of a warp's rows.
struct Norms {
  RowValues q{1, 1};
  RowValues k{1, 1};
  RowValues p{1, 1};
};

/// With F_ij = 2^(log_query_i - key_log_j), which is E_ij times the scale and the norms of q and k,
/// A is Q K^T * F and the matrix to invert is I - diag(read) (P K^T * F).
struct RowFactors {
  RowValues log_query;
  RowValues read;
};

/// The gates of a warp's rows.
struct RowGates {
  RowValues log_decay;
  RowValues log_seen;
  RowValues beta;
  float total;

  __device__ RowGates(const Gates& gates, int first_token)
      : log_decay(RowValues::load(gates.log_decay + first_token)),
        log_seen(RowValues::load(gates.log_seen + first_token)),
        beta(RowValues::load(gates.beta + first_token)),
        total(gates.log_decay[kChunk - 1]) {}
};

/// Also fills in the warp's part of `state`; the four lanes of a row write the same values.
__device__ inline RowFactors make_factors(const RowGates& gates, const Norms& norms,
                                          const Params& params, int first_token,
                                          StateFactors& state) {
  RowFactors rows;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = first_token + row_of(2 * row);
    const float log_decay = gates.log_decay.x[row];
    const float log_seen = gates.log_seen.x[row];
    const float query = params.positive_scale * norms.q.x[row];
    rows.log_query.x[row] = log_decay + fast_log2(query);
    rows.read.x[row] =
        -gates.beta.x[row] * norms.p.x[row] * fast_exp2(log_seen - rows.log_query.x[row]);
    state.read[token] = fast_exp2(log_seen) * norms.p.x[row];
    state.query[token] = fast_exp2(log_decay) * query * params.odd_scale;
    state.write[token] = fast_exp2(gates.total - log_decay) * norms.k.x[row];
  }
  if (first_token == 0) {
    state.decay = fast_exp2(gates.total);
  }
  return rows;
}

/// `blocks[index]`, without an index into registers.
__device__ inline Accumulator choose(const Accumulator (&blocks)[kChunkBlocks], int index) {
  return generate([&](int e) {
    const float low = index % 2 == 0 ? blocks[0].x[e] : blocks[1].x[e];
    const float high = index % 2 == 0 ? blocks[2].x[e] : blocks[3].x[e];
    return index < 2 ? low : high;
  });
}

/// Turns block row `row` of P K^T and Q K^T into that of T and A.
template <class C>
__device__ void mix_row(const Accumulator (&reads)[kChunkBlocks],
                        const Accumulator (&scores)[kChunkBlocks], const RowFactors& rows,
                        const float* key_logs, const Gates& gates, int row,
                        typename Shared<C>::Mixers& mixers, BlockScratch& scratch,
                        const NamedBarrier& warpgroup) {
  using T = typename C::T;
  const auto decay_of = [&](int j) {
    const auto earlier = ColumnValues::load(key_logs + kBlock * j);
    return generate([&](int e) { return fast_exp2(rows.log_query[e] - earlier[e]); });
  };

  // Until the end, T's slot holds the inversion's operands. From the diagonal on, what this loop
  // stores there is of no use.
#pragma unroll
  for (int j = 0; j < kChunkBlocks - 1; ++j) {
    const Accumulator decay = decay_of(j);
    store_block(mixers.t, kBlock * row, kBlock * j,
                round_to<Float16>(reads[j] * decay * rows.read));
    if constexpr (C::kOutputs) {
      // A block at or right of the diagonal goes to the diagonal, which is replaced below.
      store_block(mixers.a, kBlock * row, kBlock * min(j, row), round_to<T>(scores[j] * decay));
    }
  }
  const Accumulator decay = decay_of(row);
  if constexpr (C::kOutputs) {
    const Accumulator a = choose(scores, row) * decay;
    store_block(
        mixers.a, kBlock * row, kBlock * row,
        round_to<T>(generate([&](int e) { return column_of(e) <= row_of(e) ? a.x[e] : 0; })));
  }
  invert_block(choose(reads, row) * decay * rows.read, scratch, mixers.t, row);

  Accumulator inverse[kChunkBlocks];
  warpgroup.arrive_and_wait();
  invert_row(inverse, row, mixers.t);
  ColumnValues beta[kChunkBlocks];
  load_columns(beta, gates.beta);
  warpgroup.arrive_and_wait();
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    store_block(mixers.t, kBlock * row, kBlock * j, round_to<T>(inverse[j] * beta[j]));
  }
}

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
    if (params.l2norm) {
      // Only the loads come before the products, with which they would compete for shared memory.
      norms.k = lane_squares(keys.k, kBlock * row);
      norms.p = lane_squares(keys.read_keys(params), kBlock * row);
      if constexpr (C::kOutputs) {
        norms.q = lane_squares(keys.q, kBlock * row);
      }
    }
    Accumulator reads[kChunkBlocks];
    Accumulator scores[kChunkBlocks];
    start_abt<Sums::kReplace>(reads, keys.read_keys(params), keys.k);
    if constexpr (C::kOutputs) {
      start_abt<Sums::kReplace>(scores, keys.q, keys.k);
    }
    const float* key_logs = gates.log_decay;
    if (params.l2norm) {
      norms = {reciprocal_norms(norms.q), reciprocal_norms(norms.k), reciprocal_norms(norms.p)};
      // A key's norm joins its decay, and so costs nothing for each element.
      for (const int e : {0, 2}) {
        shared.scratch[turn].key_logs[kBlock * row + row_of(e)] =
            row_gates.log_decay[e] - fast_log2(norms.k[e]);
      }
      key_logs = shared.scratch[turn].key_logs;
    }
    shared.mixers.wait_free(chunk);
    const RowFactors rows =
        make_factors(row_gates, norms, params, kBlock * row, shared.factor_slots[slot]);
    if (params.l2norm) {
      warpgroup.arrive_and_wait();
    }
    wait_for_products<0>(reads, scores);
    if (C::kOutputs && params.odd_scale != 1) {
      scale(scores, params.odd_scale);
    }

    mix_row<C>(reads, scores, rows, key_logs, gates, row, shared.mixer_slots[slot],
               shared.scratch[turn].blocks[row], warpgroup);
    fence_for_async_units();
    shared.mixers.filled(chunk).arrive();
  }
}

}  // namespace longwave::comba::sm90
