// Hopper's gradient kernel, for bf16 and up to 128 keys. The equations are in
// ../gradient_tiles.cuh.
//
// It is bound by memory. Persistent blocks claim work items, each a chunk of one key head. A step
// takes 64 or 128 value columns of one of that head's value heads, and the steps of an item add up
// dQ, dK and dP in registers, so no partial result is stored. A block claims a group of
// consecutive chunks at once, and carries S from one to the next (../state_carry.h).
//
// Roles      producer   One warpgroup: a tile scheduler that also sums the gates, a warp for the
//                       TMA loads of each step and the stores of dQ, dK and dP, one that loads Q, K
//                       and P, and one that finishes the gradients of the gates.
//            consumers  A warpgroup for each of dQ, dK and dP. That of dK also carries S, while the
//                       others form F and H.
// Shared     Q, K and P (48 KB); S and dS' (64 KB); two stages of dO, Y and Z (96 KB). F and H
//            overwrite dO and Z, and the epilogue leaves the gradients in the item's last stage.
//
// Pipeline      holds             producer     released when
// pipe_steps    a step, gates     scheduler    the gates' gradients are stored
// pipe_states   S, dS'            TMA          the step's first GEMMs are done
// pipe_values   dO, Y, Z          TMA          its last GEMMs, or the epilogue, are done
// pipe_keys     Q, K, P           TMA          the item's GEMMs and l2norm have read them
// pipe_sums     GateSums          consumers    the gates' gradients are stored
#pragma once

#include "comba/chunk/gradient_tiles.cuh"
#include "device/channels.cuh"
#include "device/sm90/gemm.cuh"
#include "device/sm90/tma.cuh"
#include "device/sync.cuh"

namespace longwave::comba::sm90 {

struct GradientParams {
  /// Varlen maps if the sequences are packed. The values are dO, Y and applied * Z.
  CUtensorMap keys[kRoles], values[kRoles], d_keys[kRoles];
  FloatTensor g, beta;
  MutableFloatTensor d_g, d_beta;
  MutableStrided d_v;
  ChunkStates states, d_states;  ///< padded to whole tiles
  unsigned* next_claim;          ///< zero at the launch
  int key_heads;
  int value_dim;
  int item_steps;
  float scale;
  bool has_p;
  bool before_decay;
  bool l2norm;

  /// Without p, there is no tile of it to load or store.
  [[nodiscard]] __device__ int key_tiles() const { return has_p ? kRoles : kDp; }
};

struct GradientStep {
  Gates gates;
  Span tokens;         ///< empty after the last work item
  int chunk;           ///< its number among all
  int group;           ///< that of its group
  int place;           ///< of S; negative if the step before has left it in shared memory
  bool carries_state;  ///< to the next step
  int key_head;
  int head;
  int column;

  [[nodiscard]] __device__ TileOrigin origin(const GradientParams& params, bool of_keys) const {
    return tile_origin(params.states.groups.sequences, tokens, of_keys ? key_head : head,
                       of_keys ? 0 : column);
  }
};

template <int Keys, int Columns>
struct GradientStorage {
  using T = BFloat16;
  using ScoreTile = Tile<T, kChunk, kChunk>;
  static constexpr int kKeys = Keys;
  static constexpr int kColumns = Columns;
  static constexpr int kSteps = 4;
  static constexpr int kValueStages = 2;

  Tile<T, kChunk, Keys> keys[kRoles];
  union {
    Tile<T, kChunk, Columns> values;
    ScoreTile weights;  ///< F or H
    Tile<T, kChunk, Keys> gradient;
  } tiles[kValueStages][kRoles];
  CoreTile<T, Columns, Keys> state, d_state;
  GradientStep steps[kSteps];
  TileOrigin gradient_origins[kValueStages];
  GateSums sums[2];
  float key_gains[kChunk];  ///< beta times the key's reciprocal norm

  Pipeline<kSteps> pipe_steps;
  Pipeline<1> pipe_states;
  Pipeline<kValueStages> pipe_values;
  Pipeline<1> pipe_keys;
  Pipeline<2> pipe_sums;
  /// A phase for each step. Racecheck cannot follow named barriers here.
  MBarrier key_gains_stored, weights_stored;

  __device__ const GradientStep& wait_for_step(unsigned n) {
    pipe_steps.consumer_wait(n);
    return steps[pipe_steps.stage(n)];
  }
  /// For whole warps.
  __device__ bool has_step(unsigned n) {
    return __shfl_sync(kAllLanes, wait_for_step(n).tokens.length, 0) > 0;
  }
  __device__ auto& tiles_of(unsigned n) { return tiles[pipe_values.stage(n)]; }
};

// The producer warpgroup.

/// Publishes the steps of a work item, from step `n` on. A whole warp's work, like the next.
template <class Shared>
__device__ void schedule_item(const GradientParams& params, Shared& shared, unsigned n, int group,
                              const Group& chunk, int key_head, bool has_successor) {
  const StateCarry& carry = params.states.carry;
  const Groups& chunks = params.d_states.groups;
  const int index = chunk.index & (carry.chunks() - 1);
  const int slices = params.item_steps / carry.heads_per_key;
#pragma unroll 1
  for (int i = 0; i < params.item_steps; ++i, ++n) {
    shared.pipe_steps.producer_acquire(n);
    GradientStep& step = shared.steps[shared.pipe_steps.stage(n)];
    const Span tokens = tokens_of(chunks.sequences, chunk);
    const int head = key_head * carry.heads_per_key + carry.head_at(index, i / slices);
    if (lane_index() == 0) {
      step.tokens = tokens;
      step.key_head = key_head;
      step.head = head;
      step.column = i % slices * Shared::kColumns;
      step.chunk = chunks.first_number(chunk.sequence) + chunk.index * chunks.number_step();
      step.group = group;
      step.place = carry.place(index, head);
      step.carries_state = i + 1 == params.item_steps && has_successor;
    }
    LaneGates gates;
    gates.load<BFloat16>(params.g, params.beta, tokens, head);
    gates.store(step.gates, params.before_decay);
    shared.pipe_steps.producer_commit(n);
  }
}

template <class Shared>
__device__ void schedule_steps(const GradientParams& params, Shared& shared) {
  const Groups& groups = params.states.groups;
#pragma unroll 1
  for (unsigned n = 0;;) {
    const unsigned claim =
        __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(params.next_claim, 1) : 0, 0);
    const int group = static_cast<int>(claim / params.key_heads);
    if (group >= groups.numbers()) {
      shared.pipe_steps.producer_acquire(n);
      shared.steps[shared.pipe_steps.stage(n)].tokens.length = 0;
      shared.pipe_steps.producer_commit(n);
      return;
    }
    const auto [sequence, index] = groups[group];
    const int first = index * params.states.carry.chunks();
    const int end = min(first + params.states.carry.chunks(),
                        ceil_div(groups.sequences[sequence].length, kChunk));
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, n += params.item_steps) {
      schedule_item(params, shared, n, group, {sequence, chunk},
                    static_cast<int>(claim % params.key_heads), chunk + 1 < end);
    }
  }
}

/// Waits for the stage of step `n`, and stores the gradients that an epilogue has left in it.
template <class Shared>
__device__ void drain_values(const GradientParams& params, Shared& shared, unsigned n) {
  shared.pipe_values.producer_acquire(n);
  if (n >= Shared::kValueStages && (n + 1 - Shared::kValueStages) % params.item_steps == 0) {
#pragma unroll 1
    for (int role = 0; role < params.key_tiles(); ++role) {
      tma_start_store(shared.tiles_of(n)[role].gradient, params.d_keys[role],
                      shared.gradient_origins[shared.pipe_values.stage(n)]);
    }
    bulk_store_wait();
  }
}

template <class Shared>
__device__ void load_steps_and_store_gradients(const GradientParams& params, Shared& shared) {
#pragma unroll 1
  for (unsigned n = 0;; ++n) {
    drain_values(params, shared, n);
    const GradientStep& step = shared.wait_for_step(n);
    if (step.tokens.length == 0) {
      drain_values(params, shared, n + 1);
      return;
    }
    shared.gradient_origins[shared.pipe_values.stage(n)] = step.origin(params, true);
    auto& tiles = shared.tiles_of(n);
    arrive_and_expect_tx(shared.pipe_values.full(n), kRoles * sizeof(tiles[0].values));
    for (int role = 0; role < kRoles; ++role) {
      tma_load(tiles[role].values, params.values[role], step.origin(params, false),
               shared.pipe_values.full(n));
    }
    MBarrier& full = shared.pipe_states.full(n);
    const auto load = [&](auto& tile, const ChunkStates& all, int group, int place) {
      bulk_load(tile, all.matrices + all.offset(group, place, step.column), full);
    };
    shared.pipe_states.producer_acquire(n);
    arrive_and_expect_tx(full, (step.place < 0 ? 1 : 2) * sizeof(shared.state));
    if (step.place >= 0) {
      load(shared.state, params.states, step.group, step.place);
    }
    load(shared.d_state, params.d_states, step.chunk, step.head);
  }
}

/// The keys have a single stage. They are not prefetched: L2 does not keep them for a whole step.
template <class Shared>
__device__ void load_keys(const GradientParams& params, Shared& shared) {
#pragma unroll 1
  for (unsigned item = 0;; ++item) {
    const GradientStep& step = shared.wait_for_step(item * params.item_steps);
    if (step.tokens.length == 0) {
      return;
    }
    const TileOrigin origin = step.origin(params, true);
    MBarrier& full = shared.pipe_keys.full(item);
    arrive_and_expect_tx(full, params.key_tiles() * sizeof(shared.keys[0]));
    for (int role = 0; role < params.key_tiles(); ++role) {
      tma_load(shared.keys[role], params.keys[role], origin, full);
    }
    shared.pipe_keys.producer_acquire(item + 1);
  }
}

/// A whole warp's work, two tokens a lane.
template <class Shared>
__device__ void store_gate_gradients(const GradientParams& params, Shared& shared) {
  using T = BFloat16;
  float d_g[2] = {};
  float d_beta[2] = {};
#pragma unroll 1
  for (unsigned n = 0; shared.has_step(n); ++n) {
    const GradientStep& step = shared.steps[shared.pipe_steps.stage(n)];
    const GateSums& sums = shared.sums[shared.pipe_sums.stage(n)];
    shared.pipe_sums.consumer_wait(n);
    const float2 part = sums.d_g(params.before_decay);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      d_g[i] = (step.column == 0 ? 0 : d_g[i]) + (i == 0 ? part.x : part.y);
      d_beta[i] = (step.column == 0 ? 0 : d_beta[i]) + sums.d_beta[2 * lane_index() + i];
    }
    shared.pipe_sums.consumer_release(n);
#pragma unroll 1
    for (int i = 0; i < 2 && step.column + Shared::kColumns >= params.value_dim; ++i) {
      if (const int token = 2 * lane_index() + i; token < step.tokens.length) {
        const TokenIndex at{step.tokens.batch, step.tokens.first + token, step.head};
        const float beta = step.gates.beta[token];
        params.d_g.store<T>(at.batch, at.token, at.head, i == 0 ? d_g[0] : d_g[1]);
        params.d_beta.store<T>(
            at.batch, at.token, at.head,
            __fdividef(i == 0 ? d_beta[0] : d_beta[1], split_beta<T>(beta).applied));
        apply_deferred_beta(params.d_v.at<T>(at.batch, at.token, at.head), params.value_dim, beta);
      }
    }
    shared.pipe_steps.consumer_release(n);
  }
}

/// A consumer warpgroup. Those of dQ and dP share their code.
template <class Shared, bool IsDk>
class GradientConsumer {
 public:
  __device__ GradientConsumer(const GradientParams& params, Shared& shared, int role)
      : params_(params), shared_(shared), role_(IsDk ? kDk : role) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (unsigned item = 0, n = 0; shared_.has_step(n); ++item) {
      Gradient sum = {};
#pragma unroll 1
      for (int i = 0; i < params_.item_steps; ++i, ++n) {
        run_step(sum, item, n, i == 0);
        if (i + 1 < params_.item_steps) {
          shared_.pipe_values.consumer_release(n);
        }
      }
      epilogue(sum, item, n - 1);
    }
  }

 private:
  using T = BFloat16;
  static constexpr int kKeyFrags = Shared::kKeys / kFrag;
  using Gradient = Accumulator[kKeyFrags];

  /// The scores' GEMMs have read dO or Z, which F or H overwrites.
  [[nodiscard]] __device__ NamedBarrier values_read() const {
    return {2 + role_, kWarpgroupThreads};
  }
  /// All GEMMs have read the stage that the gradients overwrite.
  __device__ static UnalignedNamedBarrier stage_read() { return {1, kGradientThreads}; }

  __device__ const auto& keys_of(int role) const {
    return shared_.keys[role == kDp && !params_.has_p ? kDk : role];
  }

  /// Returns the lane's part of the rows' dot products with the inputs.
  __device__ __forceinline__ RowValues add_scaled(Gradient& sum, const Gradient& term,
                                                  const RowValues& factors) const {
    const RowValues dots = lane_dots(term, keys_of(role_), first_row_);
#pragma unroll
    for (int i = 0; i < kKeyFrags; ++i) {
      sum[i] = generate([&](int e) { return fmaf(term[i][e], factors[e], sum[i][e]); });
    }
    return {dots.x[0] * factors.x[0], dots.x[1] * factors.x[1]};
  }

  __device__ __forceinline__ void run_step(Gradient& sum, unsigned item, unsigned n,
                                           bool is_first) {
    const GradientStep& step = shared_.wait_for_step(n);
    const Gates& gates = step.gates;
    auto& tiles = shared_.tiles_of(n);
    GateSums& sums = shared_.sums[shared_.pipe_sums.stage(n)];
    shared_.pipe_values.consumer_wait(n);
    shared_.pipe_states.consumer_wait(n);
    Gradient term;
    gemm_ab<Acc::kZeroInit>(Sm90{}, term, tiles[role_].values,
                            IsDk ? shared_.d_state : shared_.state);
    shared_.pipe_sums.producer_acquire(n);
    if constexpr (IsDk) {
      sums.states[first_row_ / kFrag] =
          warp_dot<T>(shared_.state, shared_.d_state) * fast_exp2(gates.log_decay[kChunk - 1]);
    }
    gemm_wait<0>(Sm90{}, term);
    if constexpr (IsDk) {
      // Orders `warp_dot`'s reads before the next load. Ahead of the wait, it crashes ptxas 12.8.
      fence_proxy_async(Sm90{});
    }
    shared_.pipe_states.consumer_release(n);
    if (is_first) {
      shared_.pipe_keys.consumer_wait(item);
      squares_ = params_.l2norm ? row_squares(keys_of(role_), first_row_) : RowValues{0, 0};
    }
    const RowValues norms = reciprocal_norms(squares_);

    if constexpr (IsDk) {
      const RowValues beta = RowValues::load(gates.beta + first_row_);
      const RowValues gains{beta.x[0] * norms.x[0], beta.x[1] * norms.x[1]};
      shared_.key_gains[first_row_ + row_of(0)] = gains.x[0];
      shared_.key_gains[first_row_ + row_of(2)] = gains.x[1];
      shared_.key_gains_stored.arrive();
      sums.store_rows(kDk, first_row_,
                      add_scaled(sum, term, write_factors(gates, gains, first_row_)));
      if (__shfl_sync(kAllLanes, step.carries_state, 0)) {
        carry_state(n, gates, tiles[kDk].values);
      }
      shared_.pipe_sums.producer_commit(n);  // after which `step` may be overwritten
      shared_.weights_stored.wait(n % 2);
      gemm_atb<Acc::kAdd>(Sm90{}, sum, tiles[kDq].weights, shared_.keys[kDq]);
      gemm_atb<Acc::kAdd>(Sm90{}, sum, tiles[kDp].weights, keys_of(kDp));
    } else {
      const ScoreRows<T> rows(gates, first_row_, role_ == kDp, params_.scale, norms);
      const RowValues dots = add_scaled(sum, term, rows.state_factors());
      // No GEMM is in flight. Here, these waits keep the compilers from starting the GEMMs below,
      // for which they lack the registers, before `term` is used up.
      gemm_wait<0>(Sm90{}, sum);
      shared_.key_gains_stored.wait(n % 2);
      Accumulator scores[kChunkFrags];
      Accumulator products[kChunkFrags];
      gemm_abt<Acc::kZeroInit>(Sm90{}, scores, tiles[role_].values, tiles[kDk].values);
      gemm_abt<Acc::kZeroInit>(Sm90{}, products, keys_of(role_), shared_.keys[kDk]);
      gemm_wait<0>(Sm90{}, scores, products);
      values_read().arrive_and_wait();
      Fragment weights[kChunkFrags];
      rows.form(weights, scores, products, gates, shared_.key_gains, params_.before_decay, 1, dots,
                sums);
      shared_.pipe_sums.producer_commit(n);
#pragma unroll
      for (int j = 0; j < kChunkFrags; ++j) {
        store_fragment(tiles[role_].weights, first_row_, kFrag * j, weights[j]);
      }
      fence_proxy_async(Sm90{});
      shared_.weights_stored.arrive();
      gemm_ab<Acc::kAdd>(Sm90{}, sum, weights, shared_.keys[kDk]);
    }
    gemm_wait<0>(Sm90{}, sum);
  }

  /// S' = d_last S + K^T diag(w) B Y, transposed and in place. The barrier of the epilogue lies
  /// between it and the next step.
  template <class Values>
  __device__ __forceinline__ void carry_state(unsigned n, const Gates& gates, const Values& y) {
    constexpr int kPartFrags = 4;
    const float total = gates.log_decay[kChunk - 1];
    const float decay = fast_exp2(total);
    shared_.key_gains_stored.wait(n % 2);
    shared_.pipe_states.producer_acquire(n + 1);
#pragma unroll 1
    for (int top = first_row_; top < Shared::kColumns; top += kWarpgroupRows) {
      Fragment written[kChunkFrags];
#pragma unroll
      for (int j = 0; j < kChunkFrags; ++j) {
        const auto logs = ColumnValues::load(gates.log_decay + kFrag * j);
        const auto gains = ColumnValues::load(shared_.key_gains + kFrag * j);
        written[j] =
            round_to<T>(widen<T>(load_transposed(y, kFrag * j, top)) *
                        generate([&](int e) { return gains[e] * fast_exp2(total - logs[e]); }));
      }
      // In parts, for lack of registers.
#pragma unroll 1
      for (int key = 0; key < Shared::kKeys; key += kPartFrags * kFrag) {
        Accumulator state[kPartFrags];
#pragma unroll
        for (int i = 0; i < kPartFrags; ++i) {
          state[i] = widen<T>(load_fragment(shared_.state, top, key + kFrag * i)) * decay;
        }
        gemm_ab<Acc::kAdd>(Sm90{}, state, written, shared_.keys[kDk], 0, key);
        gemm_wait<0>(Sm90{}, state);
#pragma unroll
        for (int i = 0; i < kPartFrags; ++i) {
          store_fragment(shared_.state, top, key + kFrag * i, round_to<T>(state[i]));
        }
      }
    }
    fence_proxy_async(Sm90{});
  }

  /// `n` is the item's last step.
  __device__ __forceinline__ void epilogue(Gradient& sum, unsigned item, unsigned n) {
    if (params_.l2norm) {
      l2norm_backward(sum, keys_of(role_), first_row_, squares_, true);
    }
    fence_proxy_async(Sm90{});
    shared_.pipe_keys.consumer_release(item);
    const auto store = [&](auto& tile) {
#pragma unroll
      for (int i = 0; i < kKeyFrags; ++i) {
        store_fragment(tile, first_row_, kFrag * i, round_to<T>(sum[i]));
      }
    };
    // Without p, its gradient joins that of k, by way of the tile that p would have.
    const bool joins_dk = role_ == kDp && !params_.has_p;
    if (joins_dk) {
      store(shared_.keys[kDp]);
    }
    stage_read().arrive_and_wait();
    if (IsDk && !params_.has_p) {
#pragma unroll
      for (int i = 0; i < kKeyFrags; ++i) {
        sum[i] = sum[i] + widen<T>(load_fragment(shared_.keys[kDp], first_row_, kFrag * i));
      }
    }
    if (!joins_dk) {
      store(shared_.tiles_of(n)[role_].gradient);
    }
    fence_proxy_async(Sm90{});
    shared_.pipe_values.consumer_release(n);
  }

  const GradientParams& params_;
  Shared& shared_;
  int role_;
  int first_row_ = warp_index() % kWarpgroupWarps * kFrag;
  RowValues squares_{};  ///< of the item's rows of this role's input; zero without l2norm
};

template <int Keys, int Columns>
__global__ void __launch_bounds__(kWarpgroupThreads + kGradientThreads, 1)
    chunk_gradients(const __grid_constant__ GradientParams params) {
  using Shared = GradientStorage<Keys, Columns>;
  static_assert(sizeof(Shared) <= Sm90::kSharedLimit);
  constexpr int kLaunchRegisters = 128;
  auto& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    // The warp of the gates' gradients releases a step for all, as it is the last to read it.
    shared.pipe_steps.init(kWarpThreads, kWarpThreads);
    shared.pipe_states.init(1, kGradientThreads);
    shared.pipe_values.init(1, kGradientThreads);
    shared.pipe_keys.init(1, kGradientThreads);
    shared.pipe_sums.init(kGradientThreads, kWarpThreads);
    shared.key_gains_stored.init(kWarpgroupThreads);
    shared.weights_stored.init(2 * kWarpgroupThreads);
  }
  fence_proxy_async(Sm90{});
  __syncthreads();
  pdl_wait();

  const int warp = warp_index();
  if (const int role = warp / kWarpgroupWarps - 1; role < 0) {
    set_max_registers<32, kLaunchRegisters>(Sm90{});
    if (warp == 0) {
      schedule_steps(params, shared);
    } else if (warp == 1) {
      store_gate_gradients(params, shared);
    } else if (elect_one()) {
      warp == 2 ? load_steps_and_store_gradients(params, shared) : load_keys(params, shared);
    }
  } else if (role == kDk) {
    set_max_registers<160, kLaunchRegisters>(Sm90{});
    GradientConsumer<Shared, true>(params, shared, role).run();
  } else {
    set_max_registers<160, kLaunchRegisters>(Sm90{});
    GradientConsumer<Shared, false>(params, shared, role).run();
  }
}

}  // namespace longwave::comba::sm90
