// The frame cache's kernels.
//
// copy_frames      copies a chunk's frames to their slots, and increments those slots' stamps.
// quantize_frames  does the same for a quantized cache.
// advance_tables   updates the counts and tables after an append. It is a second launch because
//                  every block of copy_frames reads the old count.
// check_frames     compares the stamps with those that attention saved, to find overwritten frames.
// hash_frames      finds the checksums of pools that have no stamps.

#include <cstdint>

#include "common/strided.h"
#include "common/views.h"
#include "device/numeric.cuh"
#include "frame_cache/checksums.h"
#include "frame_cache/dispatch.h"
#include "frame_cache/stamps.h"
#include "frame_cache/window.h"
#include "quantized/quantize.cuh"
#include "runtime/gpu_call.h"

namespace longwave::frame_cache {
namespace {

using Vector128 = uint4;
constexpr int kVectorElements = sizeof(Vector128) / sizeof(std::uint16_t);
constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;  // of the keys, and as many of the values
constexpr int kVectorsPerBlock = kThreads * kVectorsPerThread;

/// An element's coordinates in a frame (S, NH, D).
struct Coord {
  std::int64_t token;
  std::int64_t head;
  std::int64_t channel;
};

__device__ Vector128 load(const TensorView& chunk, std::int64_t request, std::int64_t first_token,
                          const Coord& coord) {
  const std::int64_t offset = request * chunk.strides[0] +
                              (first_token + coord.token) * chunk.strides[1] +
                              coord.head * chunk.strides[2] + coord.channel;
  return *reinterpret_cast<const Vector128*>(static_cast<const std::uint16_t*>(chunk.data) +
                                             offset);
}

__device__ void store(const MutableTensorView& pool, std::int64_t request, std::int64_t slot,
                      const Coord& coord, Vector128 vector) {
  const std::int64_t offset = request * pool.strides[0] + slot * pool.strides[1] +
                              coord.token * pool.strides[2] + coord.head * pool.strides[3] +
                              coord.channel;
  *reinterpret_cast<Vector128*>(static_cast<std::uint16_t*>(pool.data) + offset) = vector;
}

struct CopyParams {
  FrameCache cache;
  TensorView k;
  TensorView v;
  MutableStrided stamps;  // null if the cache has none
  Placement placement;
  unsigned frames;
  unsigned blocks_per_frame;
};

__global__ void __launch_bounds__(kThreads) copy_frames(const __grid_constant__ CopyParams params) {
  const FrameCache& cache = params.cache;
  const std::int64_t frame_tokens = cache.k_cache.shape[2];
  const std::int64_t heads = cache.k_cache.shape[3];
  const std::int64_t vectors_per_row = cache.k_cache.shape[4] / kVectorElements;
  const std::int64_t part = blockIdx.x % params.blocks_per_frame;
  const std::int64_t index = blockIdx.x / params.blocks_per_frame % params.frames;
  const std::int64_t request = blockIdx.x / params.blocks_per_frame / params.frames;
  const std::int64_t seen = static_cast<const std::int64_t*>(
      cache.frames_seen.data)[request * cache.frames_seen.strides[0]];

  Coord coords[kVectorsPerThread];
  Vector128 keys[kVectorsPerThread] = {};
  Vector128 values[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const std::int64_t vector = part * kVectorsPerBlock + i * kThreads + threadIdx.x;
    const std::int64_t row = vector / vectors_per_row;
    coords[i] = {row / heads, row % heads, vector % vectors_per_row * kVectorElements};
    if (coords[i].token < frame_tokens) {
      keys[i] = load(params.k, request, index * frame_tokens, coords[i]);
      values[i] = load(params.v, request, index * frame_tokens, coords[i]);
    }
  }

  const int slot = params.placement.slot(index, seen);
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    if (slot != kNoSlot && coords[i].token < frame_tokens) {
      store(cache.k_cache, request, slot, coords[i], keys[i]);
      store(cache.v_cache, request, slot, coords[i], values[i]);
    }
  }
  // The frames of a chunk have different slots, so each stamp has one writer.
  if (params.stamps.data != nullptr && slot != kNoSlot && part == 0 && threadIdx.x == 0) {
    ++*params.stamps.at<std::int64_t>(request, slot);
  }
}

struct QuantizeParams {
  quantized::Quantizer quantizer;
  Strided seen;
  MutableStrided stamps;  // null if the cache has none
  Placement placement;
};

__global__ void __launch_bounds__(quantized::kQuantizeThreads, 2)
    quantize_frames(const __grid_constant__ QuantizeParams params) {
  const quantized::TileIndex at = params.quantizer.index();
  const int slot = params.placement.slot(at.frame, *params.seen.at<std::int64_t>(at.request));
  if (slot == kNoSlot) {
    return;
  }
  params.quantizer.run(at, slot);
  const bool is_first = at.head == 0 && at.tile == 0 && blockIdx.y == 0 && threadIdx.x == 0;
  if (params.stamps.data != nullptr && is_first) {
    ++*params.stamps.at<std::int64_t>(at.request, slot);
  }
}

struct AdvanceParams {
  MutableStrided table;
  MutableStrided held;
  MutableStrided seen;
  Window window;
  std::int64_t frames;
};

/// One block per request. An invalid count becomes -1, for which attention returns NaN.
__global__ void __launch_bounds__(kThreads) advance_tables(const AdvanceParams params) {
  const Window& window = params.window;
  const std::int64_t request = blockIdx.x;
  const std::int64_t before = *params.seen.at<std::int64_t>(request);
  __syncthreads();

  const bool valid = is_frame_count(before);
  const std::int64_t seen = valid ? before + params.frames : -1;
  for (std::int64_t i = threadIdx.x; i < window.capacity; i += kThreads) {
    *params.table.at<std::int32_t>(request, i) = window.slot_at(i, seen);
  }
  if (threadIdx.x == 0) {
    *params.seen.at<std::int64_t>(request) = seen;
    *params.held.at<std::int32_t>(request) = window.held(seen);
  }
}

/// One block per request.
__global__ void __launch_bounds__(kThreads) check_frames(const FrameCheck check) {
  const std::int64_t request = blockIdx.x;
  bool overwritten = false;
  for (std::int64_t position = threadIdx.x; position < check.capacity; position += kThreads) {
    overwritten |= check.is_overwritten(request, position);
  }
  overwritten = __syncthreads_or(overwritten) != 0;
  if (threadIdx.x == 0) {
    check.store_count(request, overwritten);
  }
}

struct HashParams {
  TensorView k, v;
  ReadFrames frames;
  MutableStrided checksums;
  unsigned table_width;
  unsigned blocks_per_frame;
};

constexpr int kTokensPerBlock = kThreads / kWarpThreads;

/// A warp for each token. The grid is (requests, positions, tokens), flat.
__global__ void __launch_bounds__(kThreads) hash_frames(const __grid_constant__ HashParams params) {
  const unsigned frame = blockIdx.x / params.blocks_per_frame;
  const unsigned request = frame / params.table_width;
  const unsigned position = frame % params.table_width;
  const unsigned token = blockIdx.x % params.blocks_per_frame * kTokensPerBlock + warp_index();
  if (token >= params.k.shape[2]) {
    return;
  }
  const int slot = params.frames.slot(request, position);
  const auto per_head = static_cast<unsigned>(params.k.shape[4] / kVectorElements);
  const auto vectors = static_cast<unsigned>(slot == kNoSlot ? 0 : params.k.shape[3] * per_head);
  const auto hash = [&](const TensorView& pool, unsigned vector, unsigned index) {
    const auto* row = static_cast<const std::uint16_t*>(pool.data) + request * pool.strides[0] +
                      slot * pool.strides[1] + token * pool.strides[2];
    const Vector128 x = reinterpret_cast<const Vector128*>(
        row + vector / per_head * pool.strides[3])[vector % per_head];
    return weighted(x.x, index) + weighted(x.y, index + 1) + weighted(x.z, index + 2) +
           weighted(x.w, index + 3);
  };
  std::uint64_t sum = 0;
#pragma unroll 2
  for (unsigned i = lane_index(); i < vectors; i += kWarpThreads) {
    sum += hash(params.k, i, 8 * i) + hash(params.v, i, 8 * i + 4);
  }
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (lane_index() == 0) {
    *params.checksums.at<std::uint64_t>(request, position, token) = sum;
  }
}

void launch_copy(const FrameWriteArgs& args, GpuCall& call) {
  const FrameCache& cache = args.cache;
  const auto [batch, capacity, frame_tokens, heads, head_dim] = cache.k_cache.shape;
  const std::int64_t frames = frames_in_chunk(args);
  const std::int64_t blocks_per_frame =
      ceil_div(frame_tokens * heads * head_dim, kVectorsPerBlock * kVectorElements);
  call.launch(copy_frames, {.grid = dim3(batch * frames * blocks_per_frame), .threads = kThreads},
              CopyParams{.cache = cache,
                         .k = call.aligned_input(args.k),
                         .v = call.aligned_input(args.v),
                         .stamps = MutableStrided(cache.stamps.value_or(MutableTensorView{})),
                         .placement = Placement::of(args),
                         .frames = static_cast<unsigned>(frames),
                         .blocks_per_frame = static_cast<unsigned>(blocks_per_frame)});
}

void launch_quantize(const FrameWriteArgs& args, GpuCall& call) {
  const FrameCache& cache = args.cache;
  const quantized::Quantizer quantizer{call.aligned_input(args.k),
                                       call.aligned_input(args.v),
                                       cache.frame_tokens,
                                       {cache.k_cache, cache.v_cache, *cache.key_centres}};
  call.launch(quantize_frames, quantizer.shape(false),
              QuantizeParams{quantizer, Strided(cache.frames_seen),
                             MutableStrided(cache.stamps.value_or(MutableTensorView{})),
                             Placement::of(args)});
}

}  // namespace

void write_frames_on_gpu(const FrameWriteArgs& args, GpuCall& call) {
  const FrameCache& cache = args.cache;
  const auto placement = Placement::of(args);
  if (!is_empty(args.k)) {
    cache.key_centres ? launch_quantize(args, call) : launch_copy(args, call);
  }
  if (placement.appends) {
    call.launch(advance_tables, {.grid = dim3(args.k.shape[0]), .threads = kThreads},
                AdvanceParams{.table = MutableStrided(cache.frame_table),
                              .held = MutableStrided(cache.cache_frames),
                              .seen = MutableStrided(cache.frames_seen),
                              .window = placement.window,
                              .frames = frames_in_chunk(args)});
  }
}

void check_frames_on_gpu(const FrameCheckArgs& args, GpuCall& call) {
  call.launch(check_frames, {.grid = dim3(args.frame_table.shape[0]), .threads = kThreads},
              FrameCheck::of(args));
}

void hash_frames_on_gpu(const FrameChecksumArgs& args, GpuCall& call) {
  const auto& shape = args.checksums.shape;
  const std::int64_t blocks_per_frame = ceil_div(shape[2], kTokensPerBlock);
  call.launch(hash_frames,
              {.grid = dim3(shape[0] * shape[1] * blocks_per_frame), .threads = kThreads},
              HashParams{.k = call.aligned_input(args.k_cache),
                         .v = call.aligned_input(args.v_cache),
                         .frames = ReadFrames::of(args),
                         .checksums = MutableStrided(args.checksums),
                         .table_width = static_cast<unsigned>(shape[1]),
                         .blocks_per_frame = static_cast<unsigned>(blocks_per_frame)});
}

}  // namespace longwave::frame_cache
