// Video attention on Hopper:  O = softmax(scale Q K^T + bias) V,  K and V read through a table.
//
// Blocks are persistent, and take their pieces from the plan (video/scheduler/tile_scheduler.h).
//
// Roles      One thread loads: it walks the pieces and the frame table, and starts TMA.
//            Two or three warpgroups attend, 64 queries each. They know nothing of frames.
// Overlap    A warpgroup starts Q K^T of a tile together with P V of the one before, and does the
//            softmax while the latter runs. Warpgroups take turns at starting products, so that one
//            has the tensor cores while the others are at their softmax.
// Shared     The queries, and two to four stages of keys and of values, in at most 227 KB.
// Barriers   Three rings: queries, keys, values. The loader fills them; each attending warp drains.
//            A Task travels with the queries and a KeyTile with the keys.
#pragma once

#include "device/products.cuh"
#include "device/sync.cuh"
#include "video/attention/sm90/producer.cuh"

namespace longwave::video::sm90 {

struct Params {
  CUtensorMap q;
  KeyMaps k, v;
  Problem problem;
  Outputs outputs;
};

template <class Element, int HeadDim, int Keys, int Warpgroups, bool QueriesInRegisters>
struct Traits {
  using T = Element;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeys = Keys;
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr bool kQueriesInRegisters = QueriesInRegisters;

  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kLaunchRegisters = kWarpgroups == 2 ? 168 : 128;
  static constexpr int kLoaderRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kAttendRegisters = kWarpgroups == 2 ? 232 : 160;

  using QueryTile = Tile<T, kWarpgroupRows, kHeadDim>;
  using KeyValueTile = Tile<T, kKeys, kHeadDim>;

  static constexpr int kStages =
      std::min<int>(4, (Arch::kSharedLimit - 1024 - kWarpgroups * sizeof(QueryTile)) /
                           (2 * sizeof(KeyValueTile)));
};

template <class C>
struct Shared {
  typename C::QueryTile q[C::kWarpgroups];
  typename C::KeyValueTile k[C::kStages];
  typename C::KeyValueTile v[C::kStages];
  KeyTile key_tiles[C::kStages];
  Task tasks[2];  ///< a task is still in use when the next one's queries arrive
  Pipeline<1> queries;
  Pipeline<C::kStages> keys;
  Pipeline<C::kStages> values;
};

template <class C>
__device__ void load(const Params& params, Shared<C>& shared) {
  load_tasks<C>(params, shared, C::kKeys, [&](const Task& task, MBarrier& filled) {
    arrive_and_expect_tx(filled, sizeof(shared.q));
    for (int group = 0; group < C::kWarpgroups; ++group) {
      tma_load(shared.q[group], params.q, task.queries(group * kWarpgroupRows), filled);
    }
  });
}

/// The right to start products, handed round the attending warpgroups.
template <class C>
class Turn {
 public:
  __device__ explicit Turn(int group)
      : mine_{1 + group, 2 * kWarpgroupThreads},
        next_{1 + (group + 1) % C::kWarpgroups, 2 * kWarpgroupThreads} {
    if (group == C::kWarpgroups - 1) {
      pass();
    }
  }
  __device__ void take() const { mine_.arrive_and_wait(); }
  __device__ void pass() const { next_.arrive(); }

 private:
  NamedBarrier mine_;
  NamedBarrier next_;
};

template <class C>
__device__ void attend(const Params& params, Shared<C>& shared, int warp) {
  using T = typename C::T;
  const int group = warp / kWarpgroupWarps;
  const Turn<C> turn(group);
  unsigned use = 0;
  for (unsigned round = 0;; ++round, ++use) {
    shared.queries.consumer_wait(round);
    const Task& task = shared.tasks[round % 2];
    const int tiles = __shfl_sync(kAllLanes, task.piece.tiles, 0);
    if (tiles == 0) {
      break;
    }
    Fragment q[C::kHeadDim / kFrag];
    if constexpr (C::kQueriesInRegisters) {
      load_fragments(q, shared.q[group], warp % kWarpgroupWarps * kFrag);
      fence_proxy_async(Arch{});
      shared.queries.consumer_release(round);
    }

    Accumulator output[C::kHeadDim / kFrag] = {};
    Accumulator scores[C::kKeys / kFrag];
    Fragment weights[C::kKeys / kFrag];
    Softmax softmax;
    RowValues correction{};
    KeyTile key_tile;
    const auto start_scores = [&](unsigned n) {
      const unsigned slot = shared.keys.stage(n);
      shared.keys.consumer_wait(n);
      key_tile = shared.key_tiles[slot];
      turn.take();
      if constexpr (C::kQueriesInRegisters) {
        gemm_abt<Acc::kZeroInit>(Arch{}, scores, q, shared.k[slot]);
      } else {
        gemm_abt<Acc::kZeroInit>(Arch{}, scores, shared.q[group], shared.k[slot]);
      }
    };
    const auto start_output = [&](unsigned n) {
      shared.values.consumer_wait(n);
      gemm_ab<Acc::kAdd>(Arch{}, output, weights, shared.v[shared.values.stage(n)]);
    };

    start_scores(use);
    turn.pass();
    gemm_wait<0>(Arch{}, scores);
    shared.keys.consumer_release(use);
    softmax.weigh(scores, key_tile, params.outputs.scale, correction);
    round_to<T>(weights, scores);

#pragma unroll 1
    for (const unsigned last = use + tiles - 1; use != last; ++use) {
      start_scores(use + 1);
      start_output(use);
      turn.pass();
      gemm_wait<1>(Arch{}, scores);
      shared.keys.consumer_release(use + 1);
      const bool raised = softmax.weigh(scores, key_tile, params.outputs.scale, correction);
      gemm_wait<0>(Arch{}, output);
      shared.values.consumer_release(use);
      round_to<T>(weights, scores);
      if (raised) {
        scale(output, correction);
      }
    }

    if constexpr (!C::kQueriesInRegisters) {
      shared.queries.consumer_release(round);
    }
    start_output(use);
    gemm_wait<0>(Arch{}, output);
    shared.values.consumer_release(use);

    if (task.complete<C::kWarps>(params.problem, warp, output, softmax)) {
      write_rows<T>(params.problem, params.outputs, task, warp, output, softmax);
    }
  }
  if (group == 0) {
    turn.take();  // so that no barrier is left half full
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    video_attention(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= Arch::kSharedLimit);
  auto& shared = shared_memory<Shared<C>>();
  set_up_rings<C>(shared);
  pdl_wait();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    set_max_registers<C::kLoaderRegisters, C::kLaunchRegisters>(Arch{});
    if (threadIdx.x == 0) {
      load(params, shared);
    }
  } else {
    set_max_registers<C::kAttendRegisters, C::kLaunchRegisters>(Arch{});
    attend(params, shared, warp - kWarpgroupWarps);
  }
}

}  // namespace longwave::video::sm90
