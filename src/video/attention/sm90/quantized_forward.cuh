// Attention to 8-bit frames on Hopper. Both GEMMs are INT8; video/attention/quantized_softmax.cuh
// has the equations.
//
// A warp-specialised persistent kernel, under the stream-K tile scheduler like forward.cuh.
//
// Roles      The producer, one thread, runs the scheduler, reads the frame table and issues bulk
//            copies. Two consumer warpgroups take 64 queries each.
// Overlap    The consumers ping-pong, so that one's GEMMs overlap the other's arithmetic. P V
//            starts halfway through the exponentials, in the registers of the finished scores.
// Shared     Q, and two to four stages of a key tile with its values, scales and biases.
// Barriers   Two pipelines, for Q and for the stages: the copies complete a stage, and every
//            consumer thread releases it. One named barrier per consumer orders the ping-pong.
#pragma once

#include "device/sm90/int8_gemm.cuh"
#include "device/sm90/tma.cuh"
#include "video/attention/quantized_operands.cuh"
#include "video/attention/quantized_softmax.cuh"
#include "video/attention/sm90/ping_pong.cuh"

namespace longwave::video::sm90 {

template <int HeadDim, int Keys>
struct QuantizedTraits {
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeys = Keys;
  static constexpr int kWarpgroups = 2;
  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;

  static constexpr int kLaunchRegisters = 168;
  static constexpr int kProducerRegisters = 24;
  static constexpr int kConsumerRegisters = 240;

  /// The steps of P V, and those issued before the last exponentials.
  static constexpr int kSteps = Keys / kByteFragColumns;
  static constexpr int kEarlySteps = HeadDim == 256 ? 0 : (kSteps + 1) / 2;
  /// The consumers ping-pong on Q K^T or, where the GEMMs are short, on the exponentials.
  static constexpr bool kPingPongOnGemm = HeadDim > 64;
  /// The columns of one P V. At D = 256 the registers hold half of it beside the output.
  static constexpr int kColumns = std::min(HeadDim, 128);

  using Queries = QuantizedQueries<kQueries, HeadDim>;
  using Stage = QuantizedStage<kQueries, Keys, HeadDim>;
  static constexpr int kStages =
      std::min<int>(4, (Sm90::kSharedLimit - 1024 - sizeof(Queries)) / sizeof(Stage));
};

template <class Traits>
struct QuantizedSharedStorage {
  typename Traits::Queries q;
  typename Traits::Stage stages[Traits::kStages];
  int keys[Traits::kStages];  ///< that are valid
  QueryWork work[2];          ///< the epilogue still reads one while the next one's Q arrives
  QueryScheduler scheduler;
  Pipeline<1> q_pipeline;
  Pipeline<Traits::kStages> kv_pipeline;
};

/// Commits a stage once the copies that `load(copy)` starts have landed.
template <class Load>
__device__ void bulk_load_all(MBarrier& full, Load load) {
  std::uint32_t total = 0;
  load([&](void* to, const void* from, std::uint32_t bytes) {
    bulk_load(to, from, bytes, full);
    total += bytes;
  });
  arrive_and_expect_tx(full, total);
}

template <class Traits>
__device__ void quantized_producer(const QuantizedParams& params,
                                   QuantizedSharedStorage<Traits>& shared) {
  const quantized::Format& format = params.format;
  shared.scheduler = QueryScheduler(params.problem.schedule);
  unsigned iteration = 0;
  for (unsigned work_index = 0;; ++work_index) {
    const QueryWork next = shared.scheduler.next(params.problem, Traits::kQueries);
    shared.q_pipeline.producer_acquire(work_index);
    const QueryWork& work = shared.work[work_index % 2] = next;
    if (work.item.key_tiles == 0) {
      shared.q_pipeline.producer_commit(work_index);
      return;
    }
    bulk_load_all(shared.q_pipeline.full(work_index),
                  [&](auto copy) { shared.q.load(params, work, copy); });
#pragma unroll 1
    for (int step = 0; step < work.item.key_tiles;) {
      TileSource source = params.source(work, step);
      const int run = min(format.tiles() - source.tile, work.item.steps_in_order(step));
      step += run;
#pragma unroll 1
      for (const unsigned end = iteration + run; iteration != end; ++iteration, ++source.tile) {
        const unsigned stage = shared.kv_pipeline.stage(iteration);
        shared.kv_pipeline.producer_acquire(iteration);
        shared.keys[stage] = format.tokens_of(source.tile);
        bulk_load_all(shared.kv_pipeline.full(iteration), [&](auto copy) {
          shared.stages[stage].load_keys(format, source, copy);
          shared.stages[stage].load_values(format, source, copy);
        });
      }
    }
  }
}

/// A consumer warpgroup's work on one work item.
template <class Traits>
class QuantizedMainloop {
 public:
  Accumulator output[Traits::kHeadDim / kFrag] = {};
  OnlineSoftmax softmax;

  __device__ QuantizedMainloop(const quantized::Format& format,
                               QuantizedSharedStorage<Traits>& shared, int warp)
      : format_(format), shared_(shared), warp_(warp), queries_(shared.q.factors_of(warp)) {}

  __device__ __forceinline__ void add_tile(unsigned iteration, const PingPong<Traits>& ping_pong) {
    constexpr int kCore = quantized::kCoreRows * quantized::kCoreBytes;
    constexpr int kEarly = Traits::kEarlySteps;
    const unsigned index = shared_.kv_pipeline.stage(iteration);
    const auto& stage = shared_.stages[index];
    const auto values = [&](int column) {
      return ByteOperand(stage.values + column * quantized::kCoreBytes, kCore,
                         format_.head_dim * quantized::kCoreBytes);
    };

    IntAccumulator scores[Traits::kKeys / kFrag];
    shared_.kv_pipeline.consumer_wait(iteration);
    if constexpr (Traits::kPingPongOnGemm) {
      ping_pong.wait();
    }
    int8_gemm<Traits::kHeadDim / kByteFragColumns>(
        scores,
        {shared_.q.codes + warp_ / kWarpgroupWarps * kWarpgroupRows * Traits::kHeadDim,
         quantized::kCoreRows * Traits::kHeadDim, kCore},
        {stage.keys, static_cast<unsigned>(format_.key_bytes_of(quantized::kCoreRows)), kCore});
    if constexpr (Traits::kPingPongOnGemm) {
      ping_pong.signal_next();
    }
    QuantizedSoftmax<Traits::kKeys / kFrag> tile(
        shared_.keys[index], stage.key_scales[lane_index() % quantized::kKeyGroups], queries_);
    const RowValues biases = RowValues::load(stage.biases + kFrag * warp_);
    int8_gemm_wait(scores);
    tile.find_maxima(scores, biases);
    tile.raise_reference(softmax, output);

    ByteFragment probs[Traits::kSteps];
    IntAccumulator product[Traits::kColumns / kFrag];
    if constexpr (!Traits::kPingPongOnGemm) {
      ping_pong.wait();
    }
#pragma unroll
    for (int step = 0; step < Traits::kSteps; ++step) {
      probs[step] = tile.exponentiate(scores, step);
      if (step + 1 == kEarly) {
        uint8_gemm<0, kEarly>(product, probs, values(0));
      }
    }
    uint8_gemm<kEarly, Traits::kSteps>(product, probs, values(0));
    if constexpr (!Traits::kPingPongOnGemm) {
      ping_pong.signal_next();
    }
    const ProductWeights weights = tile.weigh(softmax);
#pragma unroll
    for (int column = 0; column < Traits::kHeadDim; column += Traits::kColumns) {
      if (column > 0) {
        uint8_gemm<0, Traits::kSteps>(product, probs, values(column));
      }
      int8_gemm_wait(product);
#pragma unroll
      for (int i = 0; i < Traits::kColumns / kFrag; ++i) {
        promote(output[column / kFrag + i], product[i], weights,
                stage.value_scales + column + kFrag * i);
      }
    }
    fence_proxy_async(Sm90{});  // for the scales and biases, which a copy will overwrite
    shared_.kv_pipeline.consumer_release(iteration);
  }

 private:
  const quantized::Format& format_;
  QuantizedSharedStorage<Traits>& shared_;
  int warp_;
  QueryFactors queries_;
};

template <class Traits>
__device__ void quantized_consumer(const QuantizedParams& params,
                                   QuantizedSharedStorage<Traits>& shared, int warp) {
  const int group = warp / kWarpgroupWarps;
  const PingPong<Traits> ping_pong(group);
  unsigned iteration = 0;
  for (unsigned work_index = 0;; ++work_index) {
    shared.q_pipeline.consumer_wait(work_index);
    const QueryWork& work = shared.work[work_index % 2];
    const unsigned end = iteration + __shfl_sync(kAllLanes, work.item.key_tiles, 0);
    if (end == iteration) {
      break;
    }
    // A consumer whose queries all lie past the end of the chunk only keeps the barriers going.
    if (__shfl_sync(kAllLanes, work.queries.count, 0) <= group * kWarpgroupRows) {
      shared.q_pipeline.consumer_release(work_index);
      for (; iteration != end; ++iteration) {
        shared.kv_pipeline.consumer_wait(iteration);
        shared.kv_pipeline.consumer_release(iteration);
        ping_pong.wait();
        ping_pong.signal_next();
      }
      continue;
    }
    QuantizedMainloop<Traits> mainloop(params.format, shared, warp);
#pragma unroll 1
    for (; iteration != end; ++iteration) {
      mainloop.add_tile(iteration, ping_pong);
    }
    shared.q_pipeline.consumer_release(work_index);
    params.finish<Traits::kWarps>(work, warp, mainloop.output, mainloop.softmax);
  }
  if (group == 0) {
    ping_pong.wait();  // takes the last signal, so that no named barrier is pending at exit
  }
}

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, 1)
    quantized_attention(const __grid_constant__ QuantizedParams params) {
  static_assert(sizeof(QuantizedSharedStorage<Traits>) <= Sm90::kSharedLimit);
  auto& shared = shared_memory<QuantizedSharedStorage<Traits>>();
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(1, Traits::kWarps * kWarpThreads);
    shared.kv_pipeline.init(1, Traits::kWarps * kWarpThreads);
    fence_proxy_async(Sm90{});
  }
  __syncthreads();
  pdl_wait();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    set_max_registers<Traits::kProducerRegisters, Traits::kLaunchRegisters>(Sm90{});
    if (warp == 0 && elect_one()) {
      quantized_producer(params, shared);
    }
  } else {
    set_max_registers<Traits::kConsumerRegisters, Traits::kLaunchRegisters>(Sm90{});
    quantized_consumer(params, shared, warp - kWarpgroupWarps);
  }
}

}  // namespace longwave::video::sm90
