// The gradients of video attention on mma.sync. The equations are in video/attention/gradients.cuh.
//
// Roles      Four warps of 16 rows, which all help to load.
// Shared     The two tensors of the own rows, and two stages of the streamed ones: at most 99 KB.
// Barriers   The whole block meets at each tile.
#pragma once

#include "video/attention/gradients.cuh"
#include "video/attention/sm80/pipeline.cuh"

namespace longwave::video::sm80 {

struct BackwardParams {
  Tokens q, d_o;
  KeyTensors k, v;
  Problem problem;
  Backward backward;
};

template <class Element, int HeadDim, Job TheJob>
struct BackwardTraits {
  using T = Element;
  static constexpr int kHeadDim = HeadDim;
  static constexpr Job kJob = TheJob;
  static constexpr int kStreamed = HeadDim == 256                              ? 16
                                   : HeadDim == 128 && TheJob != Job::kQueries ? 32
                                                                               : 64;
};

template <class C>
struct BackwardShared {
  typename Gradients<C>::Own own[2];
  Stages<typename C::T, C::kStreamed, C::kHeadDim> stages;
  alignas(16) QueryFactors factors[2][C::kJob == Job::kQueries ? 2 : C::kStreamed];
  TaskList tasks;
};

template <class C, class Weigh>
__device__ __forceinline__ void add_tile(Gradients<C>& gradients, const BackwardShared<C>& shared,
                                         int slot, Weigh weigh) {
  gradients.start_scores(shared.own[0], shared.stages.k[slot]);
  gradients.start_d_weights(shared.own[1], shared.stages.v[slot]);
  weigh(shared.stages.key_tiles[slot]);
  gradients.add(shared.stages.k[slot], shared.stages.v[slot]);
}

template <class C>
__device__ __forceinline__ void differentiate_queries(const BackwardParams& params,
                                                      BackwardShared<C>& shared, const Task& task) {
  const Problem& problem = params.problem;
  const int warp = warp_index();
  load(shared.own[0], params.q, task.queries(0), problem.queries - task.first_query, problem);
  load(shared.own[1], params.d_o, task.queries(0), problem.queries - task.first_query, problem);
  const QueryFactors* factors = params.backward.factors_of(problem, task.queries(kFrag * warp));
  const QueryFactors rows[2] = {factors[row_of(0)], factors[row_of(2)]};
  Gradients<C> gradients(params.backward);
  stream(
      task.piece.tiles,
      [&](int step, int slot) { shared.stages.load_keys(params, task, step, slot); },
      [&](int slot) {
        add_tile(gradients, shared, slot, [&](KeyTile tile) { gradients.weigh_keys(rows, tile); });
      });
  gradients.template write<kWarpgroupWarps>(problem, task, warp);
}

template <class C>
__device__ __forceinline__ void differentiate_keys(const BackwardParams& params,
                                                   BackwardShared<C>& shared) {
  const Problem& problem = params.problem;
  KeyTask task(problem, params.backward, kWarpgroupRows);
  const auto load_queries = [&](int /*step*/, int slot) {
    float bias = 0;
    const TileOrigin origin = task.next(C::kStreamed, bias);
    load(shared.stages.k[slot], params.q, origin, problem.queries - origin.token, problem);
    load(shared.stages.v[slot], params.d_o, origin, problem.queries - origin.token, problem);
    if (const unsigned query = 2 * threadIdx.x; query < C::kStreamed) {
      cp_async_128(shared_address(shared.factors[slot] + query),
                   params.backward.factors_of(problem, origin) + query, 16);
    }
    if (threadIdx.x == 0) {
      shared.stages.key_tiles[slot].bias = bias;
    }
  };
  load(shared.own[0], params.k[task.cached], task.origin, task.keys, problem);
  load(shared.own[1], params.v[task.cached], task.origin, task.keys, problem);
  Gradients<C> gradients(params.backward);
  stream(task.count_tiles(C::kStreamed), load_queries, [&](int slot) {
    add_tile(gradients, shared, slot,
             [&](KeyTile tile) { gradients.weigh_queries(shared.factors[slot], tile.bias); });
  });
  gradients.write(problem, task, warp_index());
}

template <class C>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    video_gradients(const __grid_constant__ BackwardParams params) {
  static_assert(sizeof(BackwardShared<C>) <= Arch::kSharedLimit);
  auto& shared = shared_memory<BackwardShared<C>>();
  if constexpr (C::kJob == Job::kQueries) {
    shared.tasks.for_each(params.problem.plan, kWarpgroupRows,
                          [&](const Task& task) { differentiate_queries(params, shared, task); });
  } else {
    differentiate_keys(params, shared);
  }
}

}  // namespace longwave::video::sm80
