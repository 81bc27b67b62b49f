// Attention to 8-bit frames on mma.sync. Both GEMMs are INT8; video/attention/quantized_softmax.cuh
// has the equations.
//
// Roles      Four warps, which all load and compute, take 16 queries each. Two blocks share an SM
//            where they fit.
// Shared     Q and one key tile: at most 83 KB. Its values arrive during Q K^T, and the next tile's
//            keys during P V.
// Barriers   A __syncthreads before each GEMM.
#pragma once

#include "device/mma.cuh"
#include "video/attention/quantized_operands.cuh"
#include "video/attention/quantized_softmax.cuh"
#include "video/attention/sm80/pipeline.cuh"

namespace longwave::video::sm80 {

template <int HeadDim, int Keys>
struct QuantizedSharedStorage {
  QuantizedQueries<kWarpgroupRows, HeadDim> q;
  QuantizedStage<kWarpgroupRows, Keys, HeadDim> stage;
  PersistentLoop work;
};

/// An operand in K-major core matrices, of which ldmatrix loads 16 rows by 32 bytes at a time.
class ByteOperand {
 public:
  /// The strides are in bytes: to the next core matrix along the rows, and along the inner
  /// dimension.
  __device__ ByteOperand(const void* data, int row_stride, int inner_stride)
      : address_(shared_address(data) + lane_index() % 8 * quantized::kCoreBytes +
                 lane_index() / 8 % 2 * row_stride + lane_index() / 16 * inner_stride),
        row_stride_(row_stride),
        inner_stride_(inner_stride) {}

  [[nodiscard]] __device__ ByteFragment load(int frag, int step) const {
    const Fragment f =
        load_rows_of_lanes(address_ + 2 * frag * row_stride_ + 2 * step * inner_stride_);
    return {f.pairs[0], f.pairs[1], f.pairs[2], f.pairs[3]};
  }

 private:
  std::uint32_t address_;
  int row_stride_, inner_stride_;
};

/// acc += a b^T
template <bool Signed>
__device__ inline void int8_mma(IntAccumulator& acc, const ByteFragment& a, const ByteFragment& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int* x = acc.x + 4 * half;
#define LONGWAVE_MMA(type)                                                                      \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type "." type                                    \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])                                          \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[half]), \
        "r"(b.words[half + 2]))
    if constexpr (Signed) {
      LONGWAVE_MMA("s8");
    } else {
      LONGWAVE_MMA("u8");
    }
#undef LONGWAVE_MMA
  }
}

/// By the whole block.
__device__ inline void cp_async_bytes(void* to, const void* from, unsigned bytes) {
#pragma unroll 4
  for (unsigned offset = 16 * threadIdx.x; offset < bytes; offset += 16 * kWarpgroupThreads) {
    cp_async_128(shared_address(to) + offset, static_cast<const std::uint8_t*>(from) + offset, 16);
  }
}

__device__ inline void wait_for_copies() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

template <int HeadDim, int Keys>
__device__ __forceinline__ void run_work_item(const QuantizedParams& params,
                                              QuantizedSharedStorage<HeadDim, Keys>& shared,
                                              const QueryWork& work) {
  constexpr int kCore = quantized::kCoreRows * quantized::kCoreBytes;
  const quantized::Format& format = params.format;
  const int warp = warp_index();
  auto& stage = shared.stage;
  const auto copy = [](void* to, const void* from, unsigned bytes) {
    cp_async_bytes(to, from, bytes);
  };
  Accumulator output[HeadDim / kFrag] = {};
  OnlineSoftmax softmax;

  TileSource source = params.source(work, 0);
  shared.q.load(params, work, copy);
  stage.load_keys(format, source, copy);
#pragma unroll 1
  for (int step = 0; step < work.item.key_tiles; ++step) {
    wait_for_copies();
    stage.load_values(format, source, copy);
    const ByteOperand queries(shared.q.codes, quantized::kCoreRows * HeadDim, kCore);
    const ByteOperand keys(stage.keys, opaque(format.key_bytes_of(quantized::kCoreRows)), kCore);
    IntAccumulator scores[Keys / kFrag] = {};
#pragma unroll
    for (int i = 0; i < HeadDim / kByteFragColumns; ++i) {
      const ByteFragment a = queries.load(warp, i);
#pragma unroll
      for (int j = 0; j < Keys / kFrag; ++j) {
        int8_mma<true>(scores[j], a, keys.load(j, i));
      }
    }
    QuantizedSoftmax<Keys / kFrag> tile(format.tokens_of(source.tile),
                                        stage.key_scales[lane_index() % quantized::kKeyGroups],
                                        shared.q.factors_of(warp));
    tile.find_maxima(scores, RowValues::load(stage.biases + kFrag * warp));
    tile.raise_reference(softmax, output);
    ByteFragment probs[Keys / kByteFragColumns];
#pragma unroll
    for (int i = 0; i < Keys / kByteFragColumns; ++i) {
      probs[i] = tile.exponentiate(scores, i);
    }
    const ProductWeights weights = tile.weigh(softmax);

    wait_for_copies();
    if (step + 1 < work.item.key_tiles) {
      source = params.source(work, step + 1);
      stage.load_keys(format, source, copy);
    }
    const ByteOperand values(stage.values, kCore, opaque(format.head_dim * quantized::kCoreBytes));
#pragma unroll
    for (int j = 0; j < HeadDim / kFrag; ++j) {
      IntAccumulator product{};
#pragma unroll
      for (int i = 0; i < Keys / kByteFragColumns; ++i) {
        int8_mma<false>(product, probs[i], values.load(j, i));
      }
      promote(output[j], product, weights, stage.value_scales + kFrag * j);
    }
  }
  params.finish<kWarpgroupWarps>(work, warp, output, softmax);
}

template <int HeadDim, int Keys>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    quantized_attention(const __grid_constant__ QuantizedParams params) {
  static_assert(sizeof(QuantizedSharedStorage<HeadDim, Keys>) <= Sm80::kSharedLimit);
  auto& shared = shared_memory<QuantizedSharedStorage<HeadDim, Keys>>();
  shared.work.for_each(params.problem, kWarpgroupRows,
                       [&](const QueryWork& work) { run_work_item(params, shared, work); });
}

}  // namespace longwave::video::sm80
