// Comba on Hopper: one block takes one head, or 64 or 128 of its value columns, through all chunks.
//
// With G the running sum of g in a chunk of 64 tokens, d_i = exp(G_i) and E_ij = exp(G_i - G_j):
//
//     T  = (I + strictly_lower(diag(beta) (P K^T * E)))^-1 diag(beta)    A = scale lower(Q K^T * E)
//     U  = T (V - diag(d) P S)
//     O  = scale diag(d) Q S + A U
//     S' = d_last S + K^T diag(exp(G_last - G)) U
//
// Roles      Warpgroup 0 moves data: one thread loads Q, K and P; one loads V and stores O; two
//            warps take turns at summing gates.
//            Mixing warpgroups take turns at T and A, which do not depend on the state.
//            Recurring warpgroups hold S^T in registers, 64 value columns each, and do the rest
//            transposed, so that every product, rounded, is the next one's left operand.
//            There are two of one kind and one of the other.
// Shared     Three or four stages of Q, K, P and gates (49 KB at K = 128); two or three of T and A
//            (16 KB) and of V (8 KB a recurring warpgroup), which O overwrites.
// Barriers   keys:    filled by TMA and a gate warp; drained by the recurring warps.
//            mixers:  filled by a mixing warpgroup; drained by the recurring warps.
//            values:  filled by TMA; drained by the recurring warps once O stands there.
#pragma once

#include "comba/gates.cuh"
#include "comba/inverse.cuh"
#include "device/sm80/mma.cuh"
#include "device/sm90/pipeline.cuh"
#include "device/sm90/tma.cuh"
#include "device/sm90/wgmma.cuh"
#include "device/sync.cuh"

namespace longwave::comba::sm90 {

struct Params {
  CUtensorMap q, k, p, v, o;
  GateTensor g, beta;
  int length;
  int value_heads;
  int heads_per_key;
  int slices;  ///< blocks that share a head
  float scale;
};

template <class Element, int KeyDim, int Recurring>
struct Traits {
  using T = Element;
  static constexpr int kKeyDim = KeyDim;
  static constexpr int kRecurring = Recurring;
  static constexpr int kMixing = 3 - Recurring;
  static constexpr int kValueColumns = kRecurring * kWarpgroupRows;

  static constexpr int kKeyStages = KeyDim == 64 ? 4 : 3;
  static constexpr int kStages = KeyDim == 64 || Recurring == 1 ? 3 : 2;

  static constexpr int kThreads = 4 * kWarpgroupThreads;
  static constexpr int kLaunchRegisters = 128;
  static constexpr int kMoveRegisters = 32;
  static constexpr int kMixRegisters = Recurring == 1 ? 128 : 96;
  static constexpr int kRecurRegisters = Recurring == 1 ? 224 : 192;

  using KeyTile = Tile<T, kChunk, kKeyDim>;
  using SquareTile = Tile<T, kChunk, kChunk>;
};

inline constexpr int kChunkBlocks = kChunk / kBlock;
inline constexpr int kGateWarps = 2;

template <class C>
struct Shared {
  struct Keys {
    typename C::KeyTile q, k, p;
  };
  struct Mixers {
    typename C::SquareTile t, a;
  };

  Keys key_slots[C::kKeyStages];
  Mixers mixer_slots[C::kStages];
  typename C::SquareTile value_slots[C::kStages][C::kRecurring];
  Gates gate_slots[C::kKeyStages];
  Ring<C::kKeyStages, 2> keys;
  Ring<C::kStages, C::kMixing> mixers;
  Ring<C::kStages> values;
};

/// What one block computes.
struct Work {
  int batch;
  int head;  ///< of the values
  int first_column;
  unsigned chunks;

  [[nodiscard]] __device__ static int first_token(unsigned chunk) {
    return static_cast<int>(chunk) * kChunk;
  }
};

template <class C>
__device__ void load_keys(const Params& params, Shared<C>& shared, const Work& work) {
  const auto origin = [&](unsigned chunk) -> TileOrigin {
    return {.batch = work.batch,
            .token = Work::first_token(chunk),
            .head = work.head / params.heads_per_key};
  };
  for (unsigned chunk = 0; chunk < work.chunks; ++chunk) {
    auto& slot = shared.key_slots[shared.keys.slot(chunk)];
    Barrier& filled = shared.keys.filled(chunk);
    shared.keys.wait_free(chunk);
    filled.arrive_and_expect(sizeof(slot));
    load_tile(slot.k, params.k, origin(chunk), filled);
    load_tile(slot.p, params.p, origin(chunk), filled);
    load_tile(slot.q, params.q, origin(chunk), filled);
  }
}

template <class C>
__device__ void move_values(const Params& params, Shared<C>& shared, const Work& work) {
  const auto origin = [&](unsigned chunk, int group) -> TileOrigin {
    return {.batch = work.batch,
            .token = Work::first_token(chunk),
            .head = work.head,
            .column = work.first_column + group * kWarpgroupRows};
  };
  for (unsigned chunk = 0; chunk < work.chunks + C::kStages; ++chunk) {
    auto& slot = shared.value_slots[shared.values.slot(chunk)];
    if (chunk >= C::kStages) {
      shared.values.wait_free(chunk);
      for (int group = 0; group < C::kRecurring; ++group) {
        store_tile(slot[group], params.o, origin(chunk - C::kStages, group));
      }
    }
    if (chunk < work.chunks) {
      shared.values.filled(chunk).arrive_and_expect(sizeof(slot));
      for (int group = 0; group < C::kRecurring; ++group) {
        load_tile(slot[group], params.v, origin(chunk, group), shared.values.filled(chunk));
      }
    }
  }
}

template <class C>
__device__ void sum_gates(const Params& params, Shared<C>& shared, const Work& work, int turn) {
  for (unsigned chunk = turn; chunk < work.chunks; chunk += kGateWarps) {
    LaneGates gates;
    gates.load<typename C::T>(params.g, params.beta, work.batch, work.head,
                              Work::first_token(chunk), params.length);
    shared.keys.wait_free(chunk);
    gates.store(shared.gate_slots[shared.keys.slot(chunk)]);
    shared.keys.filled(chunk).arrive_as_warp();
  }
}

/// Makes T and A. Warp `row` has their block row of that number; the blocks right of the diagonal
/// stay zero from the start.
template <class C>
__device__ void mix(const Params& params, Shared<C>& shared, const Work& work, int turn, int row) {
  using T = typename C::T;
  const NamedBarrier warpgroup{1 + turn, kWarpgroupThreads};
  for (unsigned chunk = turn; chunk < work.chunks; chunk += C::kMixing) {
    const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
    const Gates& gates = shared.gate_slots[shared.keys.slot(chunk)];
    auto& mixers = shared.mixer_slots[shared.mixers.slot(chunk)];

    Accumulator reads[kChunkBlocks];
    Accumulator scores[kChunkBlocks];
    shared.keys.wait_filled(chunk);
    start_abt<Sums::kReplace>(reads, keys.p, keys.k);
    start_abt<Sums::kReplace>(scores, keys.q, keys.k);
    const auto log_decay = RowValues::load(gates.log_decay + kBlock * row);
    const auto beta = RowValues::load(gates.beta + kBlock * row);
    shared.mixers.wait_free(chunk);
    wait_for_products<0>(reads, scores);

    // T's slot first serves the inversion.
    Accumulator diagonal{};
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (j > row) {
        break;
      }
      const auto earlier = ColumnValues::load(gates.log_decay + kBlock * j);
      const Accumulator decay =
          generate([&](int e) { return fast_exp2(log_decay[e] - earlier[e]); });
      Accumulator a = generate([&](int e) { return scores[j].x[e] * decay.x[e] * params.scale; });
      const Accumulator l = generate([&](int e) { return reads[j].x[e] * decay.x[e] * beta[e]; });
      if (j == row) {
        a = generate([&](int e) { return column_of(e) <= row_of(e) ? a.x[e] : 0; });
        diagonal = generate([&](int e) { return column_of(e) < row_of(e) ? l.x[e] : 0; });
      } else {
        store_block(mixers.t, kBlock * row, kBlock * j, round_to<Float16>(l));
      }
      store_block(mixers.a, kBlock * row, kBlock * j, round_to<T>(a));
    }
    diagonal = invert_block(diagonal);
    store_block(mixers.t, kBlock * row, kBlock * row, round_to<Float16>(diagonal));
    warpgroup.arrive_and_wait();
    Accumulator inverse[kChunkBlocks];
    invert_row(inverse, row, diagonal, mixers.t);
    warpgroup.arrive_and_wait();

#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (j <= row) {
        const auto steps = ColumnValues::load(gates.beta + kBlock * j);
        store_block(mixers.t, kBlock * row, kBlock * j, round_to<T>(inverse[j] * steps));
      }
    }
    fence_for_async_units();
    shared.mixers.filled(chunk).arrive_as_warp();
  }
}

/// Carries the state. Rows here are value columns, 16 of them in this warp, from `column` on.
template <class C>
__device__ void recur(const Params& params, Shared<C>& shared, const Work& work, int group,
                      int column) {
  using T = typename C::T;
  Accumulator state[C::kKeyDim / kBlock] = {};
  for (unsigned chunk = 0; chunk < work.chunks; ++chunk) {
    const auto& keys = shared.key_slots[shared.keys.slot(chunk)];
    const Gates& gates = shared.gate_slots[shared.keys.slot(chunk)];
    const auto& mixers = shared.mixer_slots[shared.mixers.slot(chunk)];
    auto& values = shared.value_slots[shared.values.slot(chunk)][group];

    Fragment rounded_state[C::kKeyDim / kBlock];
    Accumulator update[kChunkBlocks];  // first P S, then U
    Accumulator output[kChunkBlocks];
    round_to<T>(rounded_state, state);
    shared.keys.wait_filled(chunk);
    start_abt<Sums::kReplace>(update, rounded_state, keys.p);
    start_abt<Sums::kReplace>(output, rounded_state, keys.q);

    shared.values.wait_filled(chunk);
    wait_for_products<1>(update);
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      const Accumulator v = widen<T>(load_transposed(values, kBlock * j, column));
      const auto decay = ColumnValues::load(gates.from_start + kBlock * j);
      update[j] = generate([&](int e) { return v.x[e] - decay[e] * update[j].x[e]; });
    }

    // Short of registers, the residual must wait for those of the rounded state.
    constexpr int kMayOverlap = C::kRecurring == 2 && C::kKeyDim == 128 ? 0 : 1;
    Fragment residual[kChunkBlocks];
    wait_for_products<kMayOverlap>(update);
    shared.mixers.wait_filled(chunk);
    round_to<T>(residual, update);
    start_abt<Sums::kReplace>(update, residual, mixers.t);
    scale(state, gates.from_start[kChunk - 1]);

    wait_for_products<1>(output);
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      const auto decay = ColumnValues::load(gates.from_start + kBlock * j);
      output[j] = generate([&](int e) { return output[j].x[e] * (decay[e] * params.scale); });
    }

    Fragment rounded_update[kChunkBlocks];
    Fragment decayed_update[kChunkBlocks];
    wait_for_products<0>(update);
    round_to<T>(rounded_update, update);
    start_abt<Sums::kAdd>(output, rounded_update, mixers.a);
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      decayed_update[j] = round_to<T>(update[j] * ColumnValues::load(gates.to_end + kBlock * j));
    }
    start_ab<Sums::kAdd>(state, decayed_update, keys.k);

    wait_for_products<1>(output);
    shared.mixers.drained(chunk).arrive_as_warp();
#pragma unroll
    for (int j = 0; j < kChunkBlocks; ++j) {
      store_transposed(values, kBlock * j, column, round_to<T>(output[j]));
    }
    fence_for_async_units();
    shared.values.drained(chunk).arrive_as_warp();
    wait_for_products<0>(state);
    shared.keys.drained(chunk).arrive_as_warp();
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    comba_forward(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= kSharedLimit);
  auto& shared = shared_memory<Shared<C>>();
  if (threadIdx.x == 0) {
    constexpr int kRecurringWarps = C::kRecurring * kWarpgroupWarps;
    shared.keys.init(2, kRecurringWarps);
    shared.mixers.init(kWarpgroupWarps, kRecurringWarps);
    shared.values.init(1, kRecurringWarps);
  }
  for (unsigned i = threadIdx.x; i < sizeof(shared.mixer_slots) / sizeof(uint4); i += C::kThreads) {
    reinterpret_cast<uint4*>(shared.mixer_slots)[i] = {};
  }
  fence_for_async_units();
  __syncthreads();

  const int block = static_cast<int>(blockIdx.x);
  const Work work{.batch = block / params.slices / params.value_heads,
                  .head = block / params.slices % params.value_heads,
                  .first_column = block % params.slices * C::kValueColumns,
                  .chunks = static_cast<unsigned>(ceil_div(params.length, kChunk))};
  const int group = warp_index() / kWarpgroupWarps;
  const int warp = warp_index() % kWarpgroupWarps;
  if (group == 0) {
    set_registers<C::kMoveRegisters, C::kLaunchRegisters>();
    if (warp < kGateWarps) {
      sum_gates(params, shared, work, warp);
    } else if (lane_index() == 0 && warp == kGateWarps) {
      load_keys(params, shared, work);
    } else if (lane_index() == 0) {
      move_values(params, shared, work);
    }
  } else if (group <= C::kMixing) {
    set_registers<C::kMixRegisters, C::kLaunchRegisters>();
    mix(params, shared, work, group - 1, warp);
  } else {
    set_registers<C::kRecurRegisters, C::kLaunchRegisters>();
    recur(params, shared, work, group - 1 - C::kMixing, kBlock * warp);
  }
}

}  // namespace longwave::comba::sm90
