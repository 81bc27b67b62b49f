// The warpgroups that carry the state. Their rows are value columns, 16 a warp.
#pragma once

#include "comba/chunk/sm90/traits.cuh"
#include "comba/chunk/state_io.cuh"
#include "device/mma.cuh"

namespace longwave::comba::sm90 {

/// Keeps ptxas from starting what follows any earlier, for which it lacks the registers. It
/// reorders freely, but not across a wait for a barrier; this one is over at once.
template <class C>
__device__ void keep_order(Shared<C>& shared, unsigned chunk) {
  shared.keys.wait_filled(chunk);
}

/// Starts P S (in reverse K dS) into `reads`, and for outputs Q S into `output`. A state of 256
/// keys is rounded in parts, each of which `keep` sees.
template <class C, class Keep>
__device__ void start_reading(const Params& params, Shared<C>& shared, unsigned chunk,
                              const Accumulator (&state)[C::kKeyDim / kBlock],
                              Accumulator (&reads)[kChunkBlocks],
                              Accumulator (&output)[kChunkBlocks], Keep keep) {
  const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
  shared.readers.wait_filled(chunk);
  shared.keys.wait_filled(chunk);
  constexpr int kPart = C::kKeyDim < 256 ? C::kKeyDim : 128 / C::kRecurring;
  const auto start = [&]<Sums Mode>(int first_key) {
    Fragment rounded[kPart / kBlock];
#pragma unroll
    for (int i = 0; i < kPart / kBlock; ++i) {
      rounded[i] = round_to<typename C::T>(state[first_key / kBlock + i]);
    }
    keep(rounded, first_key);
    start_abt<Mode>(reads, rounded, C::kPass == Pass::kReverse ? keys.k : keys.read_keys(params), 0,
                    first_key);
    if constexpr (C::kPass == Pass::kOutput) {
      start_abt<Mode>(output, rounded, keys.q, 0, first_key);
    }
  };
  start.template operator()<Sums::kReplace>(0);
#pragma unroll
  for (int first_key = kPart; first_key < C::kKeyDim; first_key += kPart) {
    if constexpr (C::kPass == Pass::kOutput) {
      wait_for_products<0>(reads, output);
    } else {
      wait_for_products<0>(reads);
    }
    keep_order(shared, chunk);
    start.template operator()<Sums::kAdd>(first_key);
  }
}

/// Puts the warp's results in the place of its values, for the moving thread to store.
template <class C>
__device__ void hand_over(Shared<C>& shared, unsigned chunk, int group, int column,
                          const Accumulator (&results)[kChunkBlocks]) {
  auto& values = shared.value_slots[shared.values.slot(chunk)][group];
#pragma unroll
  for (int j = 0; j < kChunkBlocks && has_results(C::kPass); ++j) {
    store_transposed(values, kBlock * j, column, round_to<typename C::T>(results[j]));
  }
  fence_for_async_units();
  shared.values.drained(chunk).arrive();
}

template <class C, class Keep>
__device__ void recur_chunk(const Params& params, Shared<C>& shared, unsigned chunk, int group,
                            int column, Accumulator (&state)[C::kKeyDim / kBlock], Keep keep) {
  using T = typename C::T;
  const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
  const auto& mixers = shared.mixer_slots[shared.mixers.slot(chunk)];
  const StateFactors& factors = shared.factor_slots[shared.mixers.slot(chunk)];
  const auto& values = shared.value_slots[shared.values.slot(chunk)][group];

  Accumulator update[kChunkBlocks];  // first P S, then the residual, then U
  Accumulator output[kChunkBlocks];
  start_reading(params, shared, chunk, state, update, output, keep);

  // Where registers allow, what a step needs from shared memory is loaded before its wait.
  constexpr bool kShortOfRegisters = C::kRecurRegisters < 3 * C::kKeyDim / 4 + 128;
  constexpr int kOutputProducts = C::kQueries ? 1 : 0;
  ColumnValues column_factors[kChunkBlocks];
  Fragment v[kChunkBlocks];
  const auto load_values = [&](int j) {
    v[j] = load_transposed(values, kBlock * j, column);
    column_factors[j] = ColumnValues::load(factors.read + kBlock * j);
  };
  shared.mixers.wait_filled(chunk);
  shared.values.wait_filled(chunk);
#pragma unroll
  for (int j = 0; j < kChunkBlocks && !kShortOfRegisters; ++j) {
    load_values(j);
  }
  wait_for_products<kOutputProducts>(update);
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    if constexpr (kShortOfRegisters) {
      if (j == kChunkBlocks / 2 && C::kKeyDim > 64) {
        keep_order(shared, chunk);
      }
      load_values(j);
    }
    const Accumulator wide = widen<T>(v[j]);
    update[j] = generate([&](int e) { return wide.x[e] - column_factors[j][e] * update[j].x[e]; });
  }
  if constexpr (kShortOfRegisters && C::kKeyDim > 64) {
    // The residual needs the registers of the rounded state.
    wait_for_products<0>(update);
    keep_order(shared, chunk);
  }
  const float decay = factors.decay;
  Fragment rounded[kChunkBlocks];
  round_to<T>(rounded, update);
  start_abt<Sums::kReplace>(update, rounded, mixers.t);
  scale(state, decay);

  if constexpr (C::kQueries) {
    load_columns(column_factors, factors.query);
    wait_for_products<1>(output);
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      output[j] = output[j] * column_factors[j];
    }
  }
  // Premixed blocks have one slot of values, whose next load must not queue behind Q and P.
  if constexpr (C::kMixing > 0) {
    shared.readers.drained(chunk).arrive();
  }
  load_columns(column_factors, factors.write);
  wait_for_products<0>(update);
  if constexpr (C::kQueries) {
    round_to<T>(rounded, update);
    start_abt<Sums::kAdd>(output, rounded, mixers.a);
  }
  Fragment written[kChunkBlocks];
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    written[j] = round_to<T>(update[j] * column_factors[j]);
  }
  start_ab<Sums::kAdd>(state, written, keys.k);

  if constexpr (C::kQueries) {
    wait_for_products<1>(output);
  }
  shared.mixers.drained(chunk).arrive();
  hand_over(shared, chunk, group, column, C::kQueries ? output : update);
  wait_for_products<0>(state);
  if constexpr (C::kMixing == 0) {
    shared.readers.drained(chunk).arrive();
  }
  shared.keys.drained(chunk).arrive();
}

/// Takes the gradient of the state from the end of a chunk to its start.
template <class C, class Keep>
__device__ void reverse_chunk(const Params& params, Shared<C>& shared, unsigned chunk, int column,
                              Accumulator (&state)[C::kKeyDim / kBlock], Keep keep) {
  using T = typename C::T;
  const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
  const auto& mixers = shared.mixer_slots[shared.mixers.slot(chunk)];
  const StateFactors& factors = shared.factor_slots[shared.mixers.slot(chunk)];

  Accumulator update[kChunkBlocks];  // first K dS, then the gradient of U from outside, then C Z
  start_reading(params, shared, chunk, state, update, update, keep);
  shared.mixers.wait_filled(chunk);
  shared.values.wait_filled(chunk);
  Fragment d_o[kChunkBlocks];
  Fragment queried[kChunkBlocks];
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    d_o[j] = load_transposed(shared.value_slots[shared.values.slot(chunk)][0], kBlock * j, column);
    queried[j] = round_to<T>(widen<T>(d_o[j]) * ColumnValues::load(factors.query + kBlock * j));
  }
  wait_for_products<0>(update);
  scale_columns(update, factors.write);
  start_ab<Sums::kAdd>(update, d_o, mixers.a);
  scale(state, factors.decay);

  wait_for_products<0>(update);
  Fragment rounded[kChunkBlocks];
  round_to<T>(rounded, update);
  start_ab<Sums::kReplace>(update, rounded, mixers.t);
  start_ab<Sums::kAdd>(state, queried, keys.q);

  wait_for_products<1>(update);
  Fragment erased[kChunkBlocks];
  round_columns<T>(erased, update, factors.read);
  start_ab<Sums::kAdd>(state, erased, keys.read_keys(params));
  shared.mixers.drained(chunk).arrive();
  hand_over(shared, chunk, 0, column, update);
  wait_for_products<0>(state);
  shared.readers.drained(chunk).arrive();
  shared.keys.drained(chunk).arrive();
}

/// The norms of a later chunk. The two warpgroups take turns at K, P and Q.
template <class C>
__device__ void measure(const Params& params, Shared<C>& shared, unsigned chunk, int group,
                        int first_token) {
  const unsigned slot = shared.keys.slot(chunk);
  const auto& keys = shared.key_slots[slot];
  shared.readers.wait_filled(chunk);
  shared.keys.wait_filled(chunk);
#pragma unroll 1
  for (int i = group; i < (C::kQueries ? 3 : 2); i += C::kRecurring) {
    const auto& tile = i == 0 ? keys.k : i == 1 ? keys.read_keys(params) : keys.q;
    const RowValues norms = reciprocal_norms(row_squares(tile, first_token));
    for (const int e : {0, 2}) {
      shared.norm_slots[slot][i][first_token + row_of(e)] = norms[e];
    }
  }
  fence_for_async_units();
  shared.norms.filled(chunk).arrive();
}

template <class C>
__device__ __forceinline__ void recur(const Params& params, Shared<C>& shared, const Work& work,
                                      int group, int warp) {
  const int first_column = work.first_column + group * kWarpgroupRows + warp * kBlock;
  Accumulator state[C::kKeyDim / kBlock] = {};
  load_state<C::kPass>(state, params, work, first_column);
  const SnapshotWriter<takes_snapshots(C::kPass)> snapshots(params.snapshots, work.segment.sequence,
                                                            work.head, first_column);
  [[maybe_unused]] unsigned measured = 0;
  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    if constexpr (C::kRecurringMeasures) {
#pragma unroll 1
      for (; params.l2norm && measured < min(chunk + 2, work.chunks()); ++measured) {
        measure(params, shared, measured, group, warp * kBlock);
      }
    }
    const auto keep = [&](const auto& rounded, int first_key) {
      snapshots.store(rounded, work.chunk_at(chunk), first_key);
    };
    if constexpr (C::kPass == Pass::kReverse) {
      reverse_chunk(params, shared, chunk, warp * kBlock, state, keep);
    } else {
      recur_chunk(params, shared, chunk, group, warp * kBlock, state, keep);
    }
  }
  store_state<C::kPass>(state, params, work, first_column);
}

}  // namespace longwave::comba::sm90
