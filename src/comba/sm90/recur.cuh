// The warpgroups that carry the state. Their rows are value columns, 16 a warp.
#pragma once

#include "comba/sm90/layout.cuh"
#include "device/sm80/mma.cuh"

namespace longwave::comba::sm90 {

/// Calls `visit(in registers, in matrix)` for those elements of the warp's state that exist.
template <int Blocks, class Visit>
__device__ void for_each_element(Accumulator (&state)[Blocks], const Timeline& timeline,
                                 int first_column, const StateMatrix& matrix, Visit visit) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int column = first_column + row_of(e);
    const int keys = column < timeline.value_dim ? timeline.key_dim - column_of(e) : 0;
    float* element = &matrix(column_of(e), column);
#pragma unroll
    for (int i = 0; i < Blocks; ++i, element += kBlock * matrix.key_stride) {
      if (kBlock * i < keys) {
        visit(state[i].x[e], *element);
      }
    }
  }
}

/// Keeps ptxas from starting what follows any earlier, for which it lacks the registers. It
/// reorders freely, but not across a wait for a barrier; this one is over at once.
template <class C>
__device__ void keep_order(Shared<C>& shared, unsigned chunk) {
  shared.keys.wait_filled(chunk);
}

/// Starts P S into `reads` and then Q S into `output`. A state of 256 keys is rounded in parts.
template <class C>
__device__ void start_reading(const Params& params, Shared<C>& shared, unsigned chunk,
                              const Accumulator (&state)[C::kKeyDim / kBlock],
                              Accumulator (&reads)[kChunkBlocks],
                              Accumulator (&output)[kChunkBlocks]) {
  const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
  constexpr int kPart = C::kKeyDim < 256 ? C::kKeyDim : 128 / C::kRecurring;
  const auto start = [&]<Sums Mode>(int first_key) {
    Fragment rounded[kPart / kBlock];
#pragma unroll
    for (int i = 0; i < kPart / kBlock; ++i) {
      rounded[i] = round_to<typename C::T>(state[first_key / kBlock + i]);
    }
    start_abt<Mode>(reads, rounded, keys.read_keys(params), 0, first_key);
    if constexpr (C::kOutputs) {
      start_abt<Mode>(output, rounded, keys.q, 0, first_key);
    }
  };
  start.template operator()<Sums::kReplace>(0);
#pragma unroll
  for (int first_key = kPart; first_key < C::kKeyDim; first_key += kPart) {
    wait_for_products<0>(reads, output);
    keep_order(shared, chunk);
    start.template operator()<Sums::kAdd>(first_key);
  }
}

template <class C>
__device__ void recur_chunk(const Params& params, Shared<C>& shared, unsigned chunk, int group,
                            int column, Accumulator (&state)[C::kKeyDim / kBlock]) {
  using T = typename C::T;
  const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
  const auto& mixers = shared.mixer_slots[shared.mixers.slot(chunk)];
  const StateFactors& factors = shared.factor_slots[shared.mixers.slot(chunk)];
  auto& values = shared.value_slots[shared.values.slot(chunk)][group];

  Accumulator update[kChunkBlocks];  // first P S, then the residual, then U
  Accumulator output[kChunkBlocks];
  shared.keys.wait_filled(chunk);
  start_reading(params, shared, chunk, state, update, output);

  // Where registers allow, what a step needs from shared memory is loaded before its wait.
  constexpr bool kShortOfRegisters = C::kRecurRegisters < 3 * C::kKeyDim / 4 + 128;
  constexpr int kOutputProducts = C::kOutputs ? 1 : 0;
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

  if constexpr (C::kOutputs) {
    load_columns(column_factors, factors.query);
    wait_for_products<1>(output);
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      output[j] = output[j] * column_factors[j];
    }
  }
  load_columns(column_factors, factors.write);
  wait_for_products<0>(update);
  if constexpr (C::kOutputs) {
    round_to<T>(rounded, update);
    start_abt<Sums::kAdd>(output, rounded, mixers.a);
  }
  Fragment written[kChunkBlocks];
#pragma unroll
  for (int j = 0; j < kChunkBlocks; ++j) {
    written[j] = round_to<T>(update[j] * column_factors[j]);
  }
  start_ab<Sums::kAdd>(state, written, keys.k);

  wait_for_products<1>(output);
  shared.mixers.drained(chunk).arrive();
  if constexpr (C::kOutputs) {
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      store_transposed(values, kBlock * j, column, round_to<T>(output[j]));
    }
  }
  fence_for_async_units();
  shared.values.drained(chunk).arrive();
  wait_for_products<0>(state);
  shared.keys.drained(chunk).arrive();
}

template <class C>
__device__ void recur(const Params& params, Shared<C>& shared, const Work& work, int group,
                      int warp) {
  const Timeline& timeline = params.timeline;
  const int first_column = work.first_column + group * kWarpgroupRows + warp * kBlock;
  Accumulator state[C::kKeyDim / kBlock] = {};
  if (first_column < 0) {
#pragma unroll
    for (int i = 0; i < C::kKeyDim / kBlock; ++i) {
      state[i] = identity() * (kBlock * i == first_column + C::kKeyDim ? 1.0F : 0.0F);
    }
  } else if (const StateMatrix start = timeline.start_of(work.segment, work.head);
             start.data != nullptr && (C::kOutputs || work.segment.from_cut < 0)) {
    for_each_element(state, timeline, first_column, start,
                     [](float& x, float stored) { x = stored; });
  }

  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    recur_chunk(params, shared, chunk, group, warp * kBlock, state);
  }

  const StateMatrix end = !C::kOutputs ? timeline.at_cuts(work.cut, work.head)
                          : work.segment.ends_sequence
                              ? params.final(work.segment.sequence, work.head)
                              : StateMatrix{};
  if (end.data != nullptr) {
    for_each_element(state, timeline, first_column, end,
                     [](float x, float& stored) { stored = x; });
  }
}

}  // namespace longwave::comba::sm90
