// T, A and the factors of all chunks, side by side, into the workspace (see chunked/params.cuh).
//
// Roles      One warpgroup does everything.
// Shared     Four tiles of the pipeline, T and A: 57 KB.
// Barriers   The whole block meets at each tile, and around the inversion.
#pragma once

#include "comba/chunk/sm80/pipeline.cuh"
#include "comba/chunk/wy.cuh"
#include "device/products.cuh"

namespace longwave::comba::sm80 {

inline constexpr int kPrepareStages = 4;

template <class T>
struct PrepareStorage {
  PipelineStorage<T, kPrepareStages> pipeline;
  WyTiles<T> wy;
  Gates gates;
  WyScratch scratch;
};

constexpr LoadOrder prepare_order(Pass pass, int panels) {
  using enum Source;
  return has_queries(pass) ? LoadOrder{}.then({kP, kQ, kK}, panels)
                           : LoadOrder{}.then({kP, kK}, panels);
}

template <class T, int KeyDim, Pass ThePass>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    comba_prepare(const __grid_constant__ Params params) {
  auto& shared = shared_memory<PrepareStorage<T>>();
  const WorkItem work = find_work_item<ThePass, 0>(params);
  const int row = warp_index();
  TilePipeline<T, kPrepareStages, prepare_order(ThePass, KeyDim / kPanel)> pipeline(
      params, work, shared.pipeline);
#pragma unroll 1
  for (unsigned chunk = 0; chunk < work.chunks(); ++chunk) {
    if (row == 0) {
      LaneGates gates;
      gates.load<T>(params.g, params.beta, work.tokens(chunk), work.head);
      gates.store(shared.gates, params.before_decay);
    }
    Accumulator reads[kChunkFrags] = {};
    Accumulator scores[kChunkFrags] = {};
    Norms norms{{0, 0}, {0, 0}, {0, 0}};  // squares at first; zeros give norms of 1
    int position = 0;
    const auto next = [&](RowValues& sums) -> const Square<T>& {
      const Square<T>& tile = pipeline.next(chunk, position);
      if (params.l2norm) {
        const RowValues more = row_squares(tile, kFrag * row);
        sums = {sums.x[0] + more.x[0], sums.x[1] + more.x[1]};
      }
      return tile;
    };
#pragma unroll
    for (int panel = 0; panel < KeyDim / kPanel; ++panel) {
      Fragment p[kPanel / kFrag];
      Fragment q[kPanel / kFrag];
      load_fragments(p, next(norms.p), kFrag * row);
      if constexpr (has_queries(ThePass)) {
        load_fragments(q, next(norms.q), kFrag * row);
      }
      const Square<T>& k = next(norms.k);
      gemm_abt<Acc::kAdd>(Arch{}, reads, p, k);
      if constexpr (has_queries(ThePass)) {
        gemm_abt<Acc::kAdd>(Arch{}, scores, q, k);
      }
    }

    const RowGates gates(shared.gates, kFrag * row);
    norms = {reciprocal_norms(norms.q), reciprocal_norms(norms.k), reciprocal_norms(norms.p)};
    store_key_logs(norms.k, gates, kFrag * row, shared.scratch);
    PreparedWy& prepared = work.prepared[chunk];
    const RowFactors rows =
        make_factors<T, ThePass>(gates, norms, params, kFrag * row, prepared.factors);
    scale(scores, params.outer_scale);
    __syncthreads();
    wy_transform<ThePass>(reads, scores, rows, shared.scratch.key_logs, shared.gates, row,
                          shared.wy, shared.scratch.blocks[row],
                          NamedBarrier{1, kWarpgroupThreads});
    __syncthreads();
    for_lower_vectors([&](unsigned at) {
      auto* to = reinterpret_cast<uint4*>(&prepared.wy) + at / 16;
      to[0] = load_shared_128(shared_address(&shared.wy.t) + at);
      if constexpr (has_queries(ThePass)) {
        to[sizeof(Square<T>) / 16] = load_shared_128(shared_address(&shared.wy.a) + at);
      }
    });
  }
}

}  // namespace longwave::comba::sm80
