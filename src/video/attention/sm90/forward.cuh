// Video attention on Hopper:  O = softmax(scale Q K^T + bias) V,  K and V read through a table.
//
// A warp-specialised persistent kernel. Its work items come from the stream-K tile scheduler
// (video/scheduler/tile_scheduler.h).
//
// Roles      The producer, one thread, runs the scheduler, reads the frame table and issues TMA.
//            Up to three consumer warpgroups take 64 queries each. They know nothing of frames.
// Overlap    In the mainloop a consumer issues Q K^T of a tile together with P V of the one before,
//            and begins the online softmax while the latter runs. The consumers ping-pong, so that
//            one has the tensor cores while the others are in their softmax.
// Shared     Q, and two to six stages of K and of V, in at most 227 KB.
// Barriers   Three pipelines, for Q, K and V: TMA completes a stage, and every consumer thread
//            releases it. A QueryWork comes with Q, and a KeyTileInfo with each stage of K.
//            One named barrier per consumer orders the ping-pong.
#pragma once

#include "device/sm80/gemm.cuh"
#include "device/sm90/gemm.cuh"
#include "device/sync.cuh"
#include "video/attention/epilogue.cuh"
#include "video/attention/sm90/ping_pong.cuh"
#include "video/attention/sm90/producer.cuh"

namespace longwave::video::sm90 {

struct Params {
  TokenMap q;
  KeyMaps k, v;
  Problem problem;
  Outputs outputs;
};

template <class Element, int HeadDim, int Keys, int Warpgroups, bool QueriesInRegisters,
          int OverlappedFrags = 0>
struct ForwardTraits {
  using T = Element;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeys = Keys;
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr bool kQueriesInRegisters = QueriesInRegisters;
  /// Of the scores, those exponentiated before the wait for P V. The previous P holds its registers
  /// until then, so only the others can be rounded as they come. The number is tuned.
  static constexpr int kOverlappedFrags = OverlappedFrags;

  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  /// A lone consumer has nobody to ping-pong with, so two blocks share an SM.
  static constexpr int kBlocksPerSm = kWarpgroups == 1 ? 2 : 1;
  static constexpr int kLaunchRegisters = kWarpgroups == 2 ? 168 : 128;
  static constexpr int kProducerRegisters = kWarpgroups == 1 ? 56 : kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 1 ? 200 : kWarpgroups == 2 ? 232 : 160;

  using QueryTile = Tile<T, kWarpgroupRows, kHeadDim>;
  using KeyValueTile = Tile<T, kKeys, kHeadDim>;

  static constexpr int kStages =
      std::min<int>(4 * kBlocksPerSm,
                    (Sm90::kSharedLimit / kBlocksPerSm - 1024 - kWarpgroups * sizeof(QueryTile)) /
                        (2 * sizeof(KeyValueTile)));
};

template <class Traits>
struct SharedStorage {
  typename Traits::QueryTile q[Traits::kWarpgroups];
  typename Traits::KeyValueTile k[Traits::kStages];
  typename Traits::KeyValueTile v[Traits::kStages];
  KeyTileInfo key_info[Traits::kStages];
  QueryWork work[2];  ///< the epilogue still reads one while the next one's Q arrives
  QueryScheduler scheduler;
  Pipeline<1> q_pipeline;
  Pipeline<Traits::kStages> k_pipeline;
  Pipeline<Traits::kStages> v_pipeline;
};

template <class Traits>
__device__ void producer(const Params& params, SharedStorage<Traits>& shared) {
  producer_mainloop<Traits, Traits::kKeys>(
      params, shared, [&](const QueryWork& work, MBarrier& full) {
        arrive_and_expect_tx(full, sizeof(shared.q));
        for (int group = 0; group < Traits::kWarpgroups; ++group) {
          const int skipped = group * kWarpgroupRows;
          params.q.load(shared.q[group], work.origin(skipped), work.queries.count - skipped, full);
        }
      });
}

/// A consumer whose queries all lie past the end of the chunk only keeps the barriers going, and
/// leaves the tensor cores to the others.
template <class Traits>
__device__ void skip_key_tiles(SharedStorage<Traits>& shared, const PingPong<Traits>& ping_pong,
                               unsigned first, int tiles) {
#pragma unroll 1
  for (unsigned iteration = first; iteration != first + tiles; ++iteration) {
    shared.k_pipeline.consumer_wait(iteration);
    shared.k_pipeline.consumer_release(iteration);
    ping_pong.wait();
    ping_pong.signal_next();
    shared.v_pipeline.consumer_wait(iteration);
    shared.v_pipeline.consumer_release(iteration);
  }
}

template <class Traits>
__device__ void consumer(const Params& params, SharedStorage<Traits>& shared, int warp) {
  using T = typename Traits::T;
  constexpr int kKeyFrags = Traits::kKeys / kFrag;
  constexpr int kOverlapped = Traits::kOverlappedFrags;
  const LogitScale& scale = params.outputs.scale;
  const int group = warp / kWarpgroupWarps;
  const PingPong<Traits> ping_pong(group);
  unsigned iteration = 0;
  for (unsigned work_index = 0;; ++work_index, ++iteration) {
    shared.q_pipeline.consumer_wait(work_index);
    const QueryWork& work = shared.work[work_index % 2];
    const int tiles = __shfl_sync(kAllLanes, work.item.key_tiles, 0);
    if (tiles == 0) {
      break;
    }
    if (__shfl_sync(kAllLanes, work.queries.count, 0) <= group * kWarpgroupRows) {
      shared.q_pipeline.consumer_release(work_index);
      skip_key_tiles(shared, ping_pong, iteration, tiles);
      iteration += tiles - 1;
      continue;
    }
    Fragment q[Traits::kHeadDim / kFrag];
    if constexpr (Traits::kQueriesInRegisters) {
      load_fragments(q, shared.q[group], warp % kWarpgroupWarps * kFrag);
      fence_proxy_async(Sm90{});
      shared.q_pipeline.consumer_release(work_index);
    }

    Accumulator output[Traits::kHeadDim / kFrag] = {};
    Accumulator scores[kKeyFrags];
    Fragment probs[kKeyFrags];
    OnlineSoftmax softmax;
    RowValues correction{};
    KeyTileInfo key_tile;
    const auto multiply_qk = [&](auto arch, unsigned n) {
      const auto& keys = shared.k[shared.k_pipeline.stage(n)];
      if constexpr (Traits::kQueriesInRegisters) {
        gemm_abt<Acc::kZeroInit>(arch, scores, q, keys);
      } else {
        gemm_abt<Acc::kZeroInit>(arch, scores, shared.q[group], keys);
      }
    };
    const auto wait_for_keys = [&](unsigned n) {
      shared.k_pipeline.consumer_wait(n);
      key_tile = shared.key_info[shared.k_pipeline.stage(n)];
    };
    const auto issue_qk = [&](unsigned n) {
      wait_for_keys(n);
      ping_pong.wait();
      multiply_qk(Sm90{}, n);
    };
    const auto issue_pv = [&](unsigned n) {
      shared.v_pipeline.consumer_wait(n);
      gemm_ab<Acc::kAdd>(Sm90{}, output, probs, shared.v[shared.v_pipeline.stage(n)]);
    };

    // Prologue: the first key tile has no P V to overlap with.
    issue_qk(iteration);
    ping_pong.signal_next();
    gemm_wait<0>(Sm90{}, scores);
    shared.k_pipeline.consumer_release(iteration);
    softmax.exponentiate(scores, key_tile, scale, correction);
    round_to<T>(probs, scores);

    // Mainloop: Q K^T and the softmax of the next key tile overlap P V of this one.
#pragma unroll 1
    for (const unsigned last = iteration + tiles - 1; iteration != last; ++iteration) {
      issue_qk(iteration + 1);
      issue_pv(iteration);
      ping_pong.signal_next();
      gemm_wait<1>(Sm90{}, scores);
      OnlineSoftmax::mask(scores, key_tile, scale);
      RowValues sum = softmax.sum;
      softmax.try_exponentiate<0, kOverlapped>(scores, key_tile.bias, scale, sum);
      if constexpr (kOverlapped > 0) {
        // This wait has passed already. It keeps ptxas from hoisting the wait for P V, and the bias
        // that it loads again keeps the second part of the softmax behind it.
        wgmma::fence_operand(scores);
        wait_for_keys(iteration + 1);
      }
      gemm_wait<0>(Sm90{}, output);
      shared.v_pipeline.consumer_release(iteration);
      softmax.try_exponentiate<kOverlapped, kKeyFrags>(scores, key_tile.bias, scale, sum);
      round_to<T>(probs, scores);
      wgmma::fence_operand(probs);  // or the conversions would not mix with the exponentials
      if (!softmax.accept<T>(sum)) [[unlikely]] {
        correction = {1, 1};
        if (!softmax.try_rescale(scores, sum, correction)) {
          // On mma.sync, as the other warps of the warpgroup need not take this branch.
          multiply_qk(Sm80{}, iteration + 1);
          fence_proxy_async(Sm90{});
          softmax.exponentiate(scores, key_tile, scale, correction);
        }
        longwave::scale(output, correction);
        round_to<T>(probs, scores);
      }
      shared.k_pipeline.consumer_release(iteration + 1);
    }

    // The last P V, then the stream-K fixup and the epilogue.
    if constexpr (!Traits::kQueriesInRegisters) {
      shared.q_pipeline.consumer_release(work_index);
    }
    issue_pv(iteration);
    gemm_wait<0>(Sm90{}, output);
    shared.v_pipeline.consumer_release(iteration);

    if (work.stream_k_fixup<Traits::kWarps>(params.problem, warp, output, softmax)) {
      epilogue<T>(params.problem, params.outputs, work, warp, output, softmax);
    }
  }
  if (group == 0) {
    ping_pong.wait();  // takes the last signal, so that no named barrier is pending at exit
  }
}

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    video_attention(const __grid_constant__ Params params) {
  static_assert(sizeof(SharedStorage<Traits>) <= Sm90::kSharedLimit);
  auto& shared = shared_memory<SharedStorage<Traits>>();
  init_pipelines<Traits>(shared);
  pdl_wait();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    set_max_registers<Traits::kProducerRegisters, Traits::kLaunchRegisters>(Sm90{});
    if (warp == 0 && elect_one()) {
      producer(params, shared);
    }
  } else {
    set_max_registers<Traits::kConsumerRegisters, Traits::kLaunchRegisters>(Sm90{});
    consumer(params, shared, warp - kWarpgroupWarps);
  }
}

}  // namespace longwave::video::sm90
