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

#include "comba/chunk/sm90/gradient_producer.cuh"
#include "device/sm90/gemm.cuh"
#include "device/sync.cuh"

namespace longwave::comba::sm90 {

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
    shared_.pipe_states.producer_acquire(n + 1);  // all three warpgroups have read S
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
