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
  shared.keys.consumer_wait(chunk);
}

/// Starts P S (in reverse K dS) into `reads`, and for outputs Q S into `output`. A state of 256
/// keys is rounded in parts, each of which `keep` sees.
template <class C, class Keep>
__device__ void start_reading(const Params& params, Shared<C>& shared, unsigned chunk,
                              const Accumulator (&state)[C::kKeyDim / kFrag],
                              Accumulator (&reads)[kChunkFrags], Accumulator (&output)[kChunkFrags],
                              Keep keep) {
  const auto& keys = shared.key_slots[shared.keys.stage(chunk)];
  shared.readers.consumer_wait(chunk);
  shared.keys.consumer_wait(chunk);
  constexpr int kPart = C::kKeyDim < 256 ? C::kKeyDim : 128 / C::kStateGroups;
  const auto start = [&]<Acc Mode>(int first_key) {
    Fragment rounded[kPart / kFrag];
#pragma unroll
    for (int i = 0; i < kPart / kFrag; ++i) {
      rounded[i] = round_to<typename C::T>(state[first_key / kFrag + i]);
    }
    keep(rounded, first_key);
    gemm_abt<Mode>(Arch{}, reads, rounded,
                   C::kPass == Pass::kReverse ? keys.k : keys.read_keys(params), 0, first_key);
    if constexpr (C::kPass == Pass::kOutput) {
      gemm_abt<Mode>(Arch{}, output, rounded, keys.q, 0, first_key);
    }
  };
  start.template operator()<Acc::kZeroInit>(0);
#pragma unroll
  for (int first_key = kPart; first_key < C::kKeyDim; first_key += kPart) {
    if constexpr (C::kPass == Pass::kOutput) {
      gemm_wait<0>(Arch{}, reads, output);
    } else {
      gemm_wait<0>(Arch{}, reads);
    }
    keep_order(shared, chunk);
    start.template operator()<Acc::kAdd>(first_key);
  }
}

/// Puts the warp's results in the place of its values, for the moving thread to store.
template <class C>
__device__ void hand_over(Shared<C>& shared, unsigned chunk, int group, int column,
                          const Accumulator (&results)[kChunkFrags]) {
  auto& values = shared.value_slots[shared.values.stage(chunk)][group];
#pragma unroll
  for (int j = 0; j < kChunkFrags && has_results(C::kPass); ++j) {
    store_transposed(values, kFrag * j, column, round_to<typename C::T>(results[j]));
  }
  fence_proxy_async(Arch{});
  shared.values.consumer_release(chunk);
}

template <class C, class Keep>
__device__ void recur_chunk(const Params& params, Shared<C>& shared, unsigned chunk, int group,
                            int column, Accumulator (&state)[C::kKeyDim / kFrag], Keep keep) {
  using T = typename C::T;
  const auto& keys = shared.key_slots[shared.keys.stage(chunk)];
  const auto& wy = shared.mixer_slots[shared.wy.stage(chunk)];
  const StateFactors& factors = shared.factor_slots[shared.wy.stage(chunk)];
  const auto& values = shared.value_slots[shared.values.stage(chunk)][group];

  Accumulator update[kChunkFrags];  // first P S, then the residual, then U
  Accumulator output[kChunkFrags];
  start_reading(params, shared, chunk, state, update, output, keep);

  // Where registers allow, what a step needs from shared memory is loaded before its wait.
  constexpr bool kShortOfRegisters = C::kStateRegisters < 3 * C::kKeyDim / 4 + 128;
  constexpr int kOutputProducts = C::kQueries ? 1 : 0;
  ColumnValues column_factors[kChunkFrags];
  Fragment v[kChunkFrags];
  const auto load_values = [&](int j) {
    v[j] = load_transposed(values, kFrag * j, column);
    column_factors[j] = ColumnValues::load(factors.read + kFrag * j);
  };
  shared.wy.consumer_wait(chunk);
  shared.values.consumer_wait(chunk);
#pragma unroll
  for (int j = 0; j < kChunkFrags && !kShortOfRegisters; ++j) {
    load_values(j);
  }
  gemm_wait<kOutputProducts>(Arch{}, update);
#pragma unroll
  for (int j = 0; j < kChunkFrags; ++j) {
    if constexpr (kShortOfRegisters) {
      if (j == kChunkFrags / 2 && C::kKeyDim > 64) {
        keep_order(shared, chunk);
      }
      load_values(j);
    }
    const Accumulator wide = widen<T>(v[j]);
    update[j] = generate([&](int e) { return wide.x[e] - column_factors[j][e] * update[j].x[e]; });
  }
  if constexpr (kShortOfRegisters && C::kKeyDim > 64) {
    // The residual needs the registers of the rounded state.
    gemm_wait<0>(Arch{}, update);
    keep_order(shared, chunk);
  }
  const float decay = factors.decay;
  Fragment rounded[kChunkFrags];
  round_to<T>(rounded, update);
  gemm_abt<Acc::kZeroInit>(Arch{}, update, rounded, wy.t);
  scale(state, decay);

  if constexpr (C::kQueries) {
    load_columns(column_factors, factors.query);
    gemm_wait<1>(Arch{}, output);
#pragma unroll
    for (int j = 0; j < kChunkFrags; ++j) {
      output[j] = output[j] * column_factors[j];
    }
  }
  // PreparedWy blocks have one slot of values, whose next load must not queue behind Q and P.
  if constexpr (C::kWyGroups > 0) {
    shared.readers.consumer_release(chunk);
  }
  load_columns(column_factors, factors.write);
  gemm_wait<0>(Arch{}, update);
  if constexpr (C::kQueries) {
    round_to<T>(rounded, update);
    gemm_abt<Acc::kAdd>(Arch{}, output, rounded, wy.a);
  }
  Fragment written[kChunkFrags];
#pragma unroll
  for (int j = 0; j < kChunkFrags; ++j) {
    written[j] = round_to<T>(update[j] * column_factors[j]);
  }
  gemm_ab<Acc::kAdd>(Arch{}, state, written, keys.k);

  if constexpr (C::kQueries) {
    gemm_wait<1>(Arch{}, output);
  }
  shared.wy.consumer_release(chunk);
  hand_over(shared, chunk, group, column, C::kQueries ? output : update);
  gemm_wait<0>(Arch{}, state);
  if constexpr (C::kWyGroups == 0) {
    shared.readers.consumer_release(chunk);
  }
  shared.keys.consumer_release(chunk);
}

/// Takes the gradient of the state from the end of a chunk to its start.
template <class C, class Keep>
__device__ void reverse_chunk(const Params& params, Shared<C>& shared, unsigned chunk, int column,
                              Accumulator (&state)[C::kKeyDim / kFrag], Keep keep) {
  using T = typename C::T;
  const auto& keys = shared.key_slots[shared.keys.stage(chunk)];
  const auto& wy = shared.mixer_slots[shared.wy.stage(chunk)];
  const StateFactors& factors = shared.factor_slots[shared.wy.stage(chunk)];

  Accumulator update[kChunkFrags];  // first K dS, then the gradient of U from outside, then C Z
  start_reading(params, shared, chunk, state, update, update, keep);
  shared.wy.consumer_wait(chunk);
  shared.values.consumer_wait(chunk);
  Fragment d_o[kChunkFrags];
  Fragment queried[kChunkFrags];
#pragma unroll
  for (int j = 0; j < kChunkFrags; ++j) {
    d_o[j] = load_transposed(shared.value_slots[shared.values.stage(chunk)][0], kFrag * j, column);
    queried[j] = round_to<T>(widen<T>(d_o[j]) * ColumnValues::load(factors.query + kFrag * j));
  }
  gemm_wait<0>(Arch{}, update);
  scale_columns(update, factors.write);
  gemm_ab<Acc::kAdd>(Arch{}, update, d_o, wy.a);
  scale(state, factors.decay);

  gemm_wait<0>(Arch{}, update);
  Fragment rounded[kChunkFrags];
  round_to<T>(rounded, update);
  gemm_ab<Acc::kZeroInit>(Arch{}, update, rounded, wy.t);
  gemm_ab<Acc::kAdd>(Arch{}, state, queried, keys.q);

  gemm_wait<1>(Arch{}, update);
  Fragment erased[kChunkFrags];
  round_columns<T>(erased, update, factors.read);
  gemm_ab<Acc::kAdd>(Arch{}, state, erased, keys.read_keys(params));
  shared.wy.consumer_release(chunk);
  hand_over(shared, chunk, 0, column, update);
  gemm_wait<0>(Arch{}, state);
  shared.readers.consumer_release(chunk);
  shared.keys.consumer_release(chunk);
}

/// The norms of a later chunk. The two warpgroups take turns at K, P and Q.
template <class C>
__device__ void measure(const Params& params, Shared<C>& shared, unsigned chunk, int group,
                        int first_token) {
  const unsigned slot = shared.keys.stage(chunk);
  const auto& keys = shared.key_slots[slot];
  shared.readers.consumer_wait(chunk);
  shared.keys.consumer_wait(chunk);
#pragma unroll 1
  for (int i = group; i < (C::kQueries ? 3 : 2); i += C::kStateGroups) {
    const auto& tile = i == 0 ? keys.k : i == 1 ? keys.read_keys(params) : keys.q;
    const RowValues norms = reciprocal_norms(row_squares(tile, first_token));
    for (const int e : {0, 2}) {
      shared.norm_slots[slot][i][first_token + row_of(e)] = norms[e];
    }
  }
  fence_proxy_async(Arch{});
  shared.norms.producer_commit(chunk);
}

template <class C>
__device__ __forceinline__ void recur(const Params& params, Shared<C>& shared, const WorkItem& work,
                                      int group, int warp) {
  const int first_column = work.first_column + group * kWarpgroupRows + warp * kFrag;
  Accumulator state[C::kKeyDim / kFrag] = {};
  load_state<C::kPass>(state, params, work, first_column);
  const ChunkStateWriter<takes_snapshots(C::kPass)> snapshots(
      params.snapshots, work.segment.sequence, work.head, first_column);
  [[maybe_unused]] unsigned measured = 0;
  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    if constexpr (C::kNormsInStateGroups) {
#pragma unroll 1
      for (; params.l2norm && measured < min(chunk + 2, work.chunks()); ++measured) {
        measure(params, shared, measured, group, warp * kFrag);
      }
    }
    const auto keep = [&](const auto& rounded, int first_key) {
      snapshots.store(rounded, work.chunk_at(chunk), first_key);
    };
    if constexpr (C::kPass == Pass::kReverse) {
      reverse_chunk(params, shared, chunk, warp * kFrag, state, keep);
    } else {
      recur_chunk(params, shared, chunk, group, warp * kFrag, state, keep);
    }
  }
  store_state<C::kPass>(state, params, work, first_column);
}

}  // namespace longwave::comba::sm90
