// Video attention on mma.sync:  O = softmax(scale Q K^T + bias) V,  K and V read through a table.
//
// Blocks are persistent, and take their pieces from the plan (video/scheduler/tile_scheduler.h).
//
// Roles      Four warps of 32 queries, so that each fragment of K or V serves two products; of 16
//            at D = 256. Two blocks share a multiprocessor where they fit, and cover each other's
//            softmax.
// Shared     The queries, and two stages of keys and values: at most 98 KB.
// Barriers   The whole block meets at each tile.
#pragma once

#include "device/products.cuh"
#include "video/attention/sm80/pipeline.cuh"

namespace longwave::video::sm80 {

struct Params {
  Tokens q;
  KeyTensors k, v;
  Problem problem;
  Outputs outputs;
};

template <class Element, int HeadDim>
struct Traits {
  using T = Element;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeys = 8192 / HeadDim;
  static constexpr int kPartsPerWarp = HeadDim == 256 ? 1 : 2;  ///< of 16 queries
  static constexpr int kParts = kPartsPerWarp * kWarpgroupWarps;
  static constexpr int kQueries = kParts * kFrag;
};

template <class C>
struct Shared {
  Tile<typename C::T, C::kQueries, C::kHeadDim> q;
  Stages<typename C::T, C::kKeys, C::kHeadDim> stages;
  TaskList tasks;
};

/// sums[part] += left(part, i) times the blocks right(i, j), over `Steps` values of i
template <class T, int Steps, int Parts, int Blocks, class Left, class Right>
__device__ __forceinline__ void multiply_parts(Accumulator (&sums)[Parts][Blocks], Left left,
                                               Right right) {
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
    Fragment a[Parts];
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      a[part] = left(part, i);
    }
#pragma unroll
    for (int j = 0; j < Blocks; ++j) {
      const FragmentB b = right(kFrag * i, kFrag * j);
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        mma<T>(sums[part][j], a[part], b);
      }
    }
  }
}

template <class C>
__device__ __forceinline__ void attend(const Params& params, Shared<C>& shared, const Task& task) {
  using T = typename C::T;
  const int first_part = warp_index() * C::kPartsPerWarp;
  Accumulator output[C::kPartsPerWarp][C::kHeadDim / kFrag] = {};
  Softmax softmax[C::kPartsPerWarp];
  const auto add_tile = [&](int slot) {
    Accumulator scores[C::kPartsPerWarp][C::kKeys / kFrag] = {};
    multiply_parts<T, C::kHeadDim / kFrag>(
        scores,
        [&](int part, int i) {
          return load_fragment(shared.q, kFrag * (first_part + part), kFrag * i);
        },
        [&](int column, int key) { return load_b_transposed(shared.stages.k[slot], key, column); });
    const KeyTile key_tile = shared.stages.key_tiles[slot];
    Fragment weights[C::kPartsPerWarp][C::kKeys / kFrag];
#pragma unroll
    for (int part = 0; part < C::kPartsPerWarp; ++part) {
      if (RowValues correction;
          softmax[part].weigh(scores[part], key_tile, params.outputs.scale, correction)) {
        scale(output[part], correction);
      }
      round_to<T>(weights[part], scores[part]);
    }
    multiply_parts<T, C::kKeys / kFrag>(
        output, [&](int part, int i) { return weights[part][i]; },
        [&](int key, int column) { return load_b(shared.stages.v[slot], key, column); });
  };

  load(shared.q, params.q, task.queries(0), params.problem.queries - task.first_query,
       params.problem);
  stream(
      task.piece.tiles,
      [&](int step, int slot) { shared.stages.load_keys(params, task, step, slot); }, add_tile);
#pragma unroll
  for (int part = 0; part < C::kPartsPerWarp; ++part) {
    if (task.complete<C::kParts>(params.problem, first_part + part, output[part], softmax[part])) {
      write_rows<T>(params.problem, params.outputs, task, first_part + part, output[part],
                    softmax[part]);
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    video_attention(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= Arch::kSharedLimit);
  auto& shared = shared_memory<Shared<C>>();
  shared.tasks.for_each(params.problem.plan, C::kQueries,
                        [&](const Task& task) { attend(params, shared, task); });
}

}  // namespace longwave::video::sm80
