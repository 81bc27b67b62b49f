// The gradients of video attention on Hopper. The equations are in video/attention/gradients.cuh.
//
// Blocks that hold queries are persistent and follow a plan, as in the forward pass. A block that
// holds keys takes one tile of them.
//
// Roles      One thread loads. Two warpgroups take 64 rows each; while one is at its exponentials,
//            the other has the tensor cores.
// Shared     The two tensors of the own rows, and up to eight streamed tiles, in at most 227 KB.
// Barriers   The three rings of the forward pass, named as a block that holds queries sees them.
#pragma once

#include "video/attention/gradients.cuh"
#include "video/attention/sm90/producer.cuh"

namespace longwave::video::sm90 {

struct BackwardParams {
  CUtensorMap q, d_o;
  KeyMaps k, v;
  Problem problem;
  Backward backward;
};

template <class Element, int HeadDim, Job TheJob, int Streamed>
struct BackwardTraits {
  using T = Element;
  static constexpr int kHeadDim = HeadDim;
  static constexpr Job kJob = TheJob;
  static constexpr int kStreamed = Streamed;

  static constexpr int kWarpgroups = 2;
  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;  ///< or keys
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kLaunchRegisters = 168;
  static constexpr int kLoaderRegisters = 40;
  static constexpr int kRegisters = 232;
  static constexpr int kTiles = std::min<int>(
      8, (Arch::kSharedLimit - 3072 - 4 * kQueries * HeadDim) / (2 * Streamed * HeadDim));
};

template <class C>
struct BackwardShared {
  /// The first streamed tensor is needed for longer, and gets the odd tile.
  static constexpr int kKeyStages = (C::kTiles + 1) / 2;
  static constexpr int kValueStages = C::kTiles / 2;

  typename Gradients<C>::Own own[2][C::kWarpgroups];
  typename Gradients<C>::Streamed k[kKeyStages];
  typename Gradients<C>::Streamed v[kValueStages];
  alignas(16) QueryFactors factors[kKeyStages][C::kJob == Job::kQueries ? 2 : C::kStreamed];
  KeyTile key_tiles[kKeyStages];
  Task tasks[2];
  Pipeline<1> queries;
  Pipeline<kKeyStages> keys;
  Pipeline<kValueStages> values;
};

template <class C>
__device__ void load_for_queries(const BackwardParams& params, BackwardShared<C>& shared) {
  load_tasks<C>(params, shared, C::kStreamed, [&](const Task& task, MBarrier& filled) {
    arrive_and_expect_tx(filled, sizeof(shared.own));
    for (int group = 0; group < C::kWarpgroups; ++group) {
      tma_load(shared.own[0][group], params.q, task.queries(group * kWarpgroupRows), filled);
      tma_load(shared.own[1][group], params.d_o, task.queries(group * kWarpgroupRows), filled);
    }
  });
}

template <class C>
__device__ void load_for_keys(const BackwardParams& params, BackwardShared<C>& shared) {
  KeyTask task(params.problem, params.backward, C::kQueries);
  const unsigned tiles = task.count_tiles(C::kStreamed);
  if (tiles == 0) {
    return;
  }
  arrive_and_expect_tx(shared.queries.full(0), sizeof(shared.own));
  TileOrigin origin = task.origin;
  for (int group = 0; group < C::kWarpgroups; ++group, origin.token += kWarpgroupRows) {
    params.k.load(shared.own[0][group], task.cached, origin, shared.queries.full(0));
    params.v.load(shared.own[1][group], task.cached, origin, shared.queries.full(0));
  }
#pragma unroll 1
  for (unsigned use = 0; use < tiles; ++use) {
    const unsigned slot = shared.keys.stage(use);
    shared.keys.producer_acquire(use);
    origin = task.next(C::kStreamed, shared.key_tiles[slot].bias);
    MBarrier& filled = shared.keys.full(use);
    arrive_and_expect_tx(filled, sizeof(shared.k[0]) + sizeof(shared.factors[0]));
    tma_load(shared.k[slot], params.q, origin, filled);
    bulk_load(shared.factors[slot], params.backward.factors_of(params.problem, origin), filled);
    shared.values.producer_acquire(use);
    arrive_and_expect_tx(shared.values.full(use), sizeof(shared.v[0]));
    tma_load(shared.v[shared.values.stage(use)], params.d_o, origin, shared.values.full(use));
  }
}

/// `rows` are the factors of the warp's own rows, if those are queries.
template <class C>
__device__ __forceinline__ void add_tile(Gradients<C>& gradients, BackwardShared<C>& shared,
                                         int group, unsigned use, const QueryFactors (&rows)[2]) {
  const unsigned slot = shared.keys.stage(use);
  const auto& second = shared.v[shared.values.stage(use)];
  shared.keys.consumer_wait(use);
  const KeyTile tile = shared.key_tiles[slot];
  gradients.start_scores(shared.own[0][group], shared.k[slot]);
  shared.values.consumer_wait(use);
  gradients.start_d_weights(shared.own[1][group], second);
  if constexpr (C::kJob == Job::kQueries) {
    gradients.weigh_keys(rows, tile);
    shared.values.consumer_release(use);
    gradients.add(shared.k[slot], second);
  } else {
    gradients.weigh_queries(shared.factors[slot], tile.bias);
    gradients.add(shared.k[slot], second);
    shared.values.consumer_release(use);
    fence_proxy_async(Arch{});  // the factors were read by ordinary loads
  }
  shared.keys.consumer_release(use);
}

template <class C>
__device__ __forceinline__ void differentiate_queries(const BackwardParams& params,
                                                      BackwardShared<C>& shared, int warp) {
  unsigned use = 0;
  for (unsigned round = 0;; ++round) {
    shared.queries.consumer_wait(round);
    const Task& task = shared.tasks[round % 2];
    const unsigned tiles = __shfl_sync(kAllLanes, task.piece.tiles, 0);
    if (tiles == 0) {
      return;
    }
    const QueryFactors* factors =
        params.backward.factors_of(params.problem, task.queries(kFrag * warp));
    const QueryFactors rows[2] = {factors[row_of(0)], factors[row_of(2)]};
    Gradients<C> gradients(params.backward);
#pragma unroll 1
    for (const unsigned end = use + tiles; use != end; ++use) {
      add_tile(gradients, shared, warp / kWarpgroupWarps, use, rows);
    }
    shared.queries.consumer_release(round);
    gradients.template write<C::kWarps>(params.problem, task, warp);
  }
}

template <class C>
__device__ __forceinline__ void differentiate_keys(const BackwardParams& params,
                                                   BackwardShared<C>& shared, int warp) {
  const KeyTask task(params.problem, params.backward, C::kQueries);
  const unsigned tiles = __shfl_sync(kAllLanes, task.count_tiles(C::kStreamed), 0);
  if (tiles > 0) {
    shared.queries.consumer_wait(0);
  }
  Gradients<C> gradients(params.backward);
#pragma unroll 1
  for (unsigned use = 0; use < tiles; ++use) {
    add_tile(gradients, shared, warp / kWarpgroupWarps, use, {});
  }
  gradients.write(params.problem, task, warp);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    video_gradients(const __grid_constant__ BackwardParams params) {
  static_assert(sizeof(BackwardShared<C>) <= Arch::kSharedLimit);
  auto& shared = shared_memory<BackwardShared<C>>();
  set_up_rings<C>(shared);

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    set_max_registers<C::kLoaderRegisters, C::kLaunchRegisters>(Arch{});
    if (threadIdx.x > 0) {
      return;
    }
    if constexpr (C::kJob == Job::kQueries) {
      load_for_queries(params, shared);
    } else {
      load_for_keys(params, shared);
    }
  } else {
    set_max_registers<C::kRegisters, C::kLaunchRegisters>(Arch{});
    if constexpr (C::kJob == Job::kQueries) {
      differentiate_queries(params, shared, warp - kWarpgroupWarps);
    } else {
      differentiate_keys(params, shared, warp - kWarpgroupWarps);
    }
  }
}

}  // namespace longwave::video::sm90
