// The operands of attention to 8-bit frames (quantized/format.h), in global and in shared memory.
#pragma once

#include <cstdint>

#include "quantized/quantize.cuh"
#include "video/attention/epilogue.cuh"
#include "video/attention/quantized_softmax.cuh"

namespace longwave::video {

/// Where a key tile's parts are. The frame's later tiles follow from it.
struct TileSource {
  const std::uint8_t* keys;    ///< of the frame's head
  const std::uint8_t* values;  ///< likewise
  const float* biases;         ///< of the work item's queries, for this frame
  int tile;
};

struct QuantizedParams {
  Problem problem;
  quantized::Format format;
  quantized::StridedPools<const void> past, own;  ///< the cache, and the chunk in the workspace
  /// By flat row, in core matrices, and padded with zeros to the kernel's head size.
  std::uint8_t* queries;
  float2* query_factors;  ///< by flat row: the scale and the bound of QueryFactors
  /// (B, NH, frames, rows): scale q . centre + the frame's bias, in base 2. A request's visible
  /// frames come first, and its chunk's after them.
  float* biases;
  int chunk_frames;
  Outputs outputs;
  bool is_half;

  [[nodiscard]] __device__ float* biases_of(int request, int head, int index) const {
    const std::int64_t frames = problem.table_width + chunk_frames;
    return biases +
           ((std::int64_t{request} * problem.heads + head) * frames + index) * problem.rows;
  }

  /// Of mainloop iteration `step`.
  [[nodiscard]] __device__ TileSource source(const QueryWork& work, int step) const {
    const unsigned tile = work.item.key_tile(step);
    const int index = static_cast<int>(tile / format.tiles());
    const int visible = max(work.frames, 0);
    const auto& pools = index < visible ? past : own;
    const int slot = index < visible ? problem.frames_of(work.batch)[index].slot : index - visible;
    return {pools.keys.at<std::uint8_t>(work.batch, slot, work.head),
            pools.values.at<std::uint8_t>(work.batch, slot, work.head),
            biases_of(work.batch, work.head, index) + work.first_row,
            static_cast<int>(tile) - index * format.tiles()};
  }

  /// The stream-K fixup and the epilogue of a warp's 16 rows.
  template <int Warps, int Frags>
  __device__ void finish(const QueryWork& work, int warp, Accumulator (&output)[Frags],
                         OnlineSoftmax& softmax) const {
    if (work.stream_k_fixup<Warps>(problem, warp, output, softmax)) {
      is_half ? epilogue<Float16>(problem, outputs, work, warp, output, softmax)
              : epilogue<BFloat16>(problem, outputs, work, warp, output, softmax);
    }
  }
};

// Each of the next three calls `copy(to, from, bytes)` for its parts. All are multiples of 16.

template <int Queries, int HeadDim>
struct alignas(128) QuantizedQueries {
  std::uint8_t codes[Queries * HeadDim];
  float2 factors[Queries];

  [[nodiscard]] __device__ QueryFactors factors_of(int warp) const {
    const float2 upper = factors[kFrag * warp + row_of(0)];
    const float2 lower = factors[kFrag * warp + row_of(2)];
    return {{upper.x, lower.x}, {upper.y, lower.y}};
  }

  template <class Copy>
  __device__ void load(const QuantizedParams& params, const QueryWork& work, Copy copy) {
    const std::int64_t row = params.problem.flat_row(work.batch, work.head, work.first_row);
    copy(codes, params.queries + row * HeadDim, sizeof(codes));
    copy(factors, params.query_factors + row, sizeof(factors));
  }
};

/// What a short tile or a narrow head does not fill stays stale. Integers have no NaN, so that is
/// harmless: it meets zeros in Q or P, or gives results that are masked or not stored.
template <int Queries, int Keys, int HeadDim>
struct alignas(128) QuantizedStage {
  std::uint8_t keys[Keys * HeadDim];
  std::uint8_t values[Keys * HeadDim];
  float value_scales[HeadDim];
  float biases[Queries];
  float key_scales[quantized::kKeyGroups];

  template <class Copy>
  __device__ void load_keys(const quantized::Format& format, const TileSource& from, Copy copy) {
    copy(keys, from.keys + from.tile * Keys * format.padded_dim(),
         format.key_bytes_of(format.tokens_of(from.tile)));
    copy(key_scales, from.keys + format.key_scale(from.tile, 0), sizeof(key_scales));
    copy(biases, from.biases, sizeof(biases));
  }

  template <class Copy>
  __device__ void load_values(const quantized::Format& format, const TileSource& from, Copy copy) {
    copy(values, from.values + from.tile * Keys * format.head_dim,
         format.value_bytes_of(format.tokens_of(from.tile)));
    copy(value_scales, from.values + format.value_scale(from.tile, 0),
         format.padded_dim() * sizeof(float));
  }
};

/// Queues the scheduler, and the kernels that quantize the chunk and its queries.
QuantizedParams prepare_quantized(const QuantizedCall& args, const Tiling& tiling, GpuCall& call);

/// Calls `function.operator()<HeadDim, Keys>()` with the padded head size and the keys of a tile.
template <class Function>
void with_quantized_tile(const QuantizedCall& args, Function function) {
  const quantized::Format format(args.frame_tokens, args.q.shape[3]);
  with_padded_width(format.head_dim, [&]<int HeadDim> {
    if constexpr (HeadDim <= quantized::kWideTileHeadDim) {
      if (format.tile_tokens == quantized::kWideTiles[0]) {
        return function.template operator()<HeadDim, quantized::kWideTiles[0]>();
      }
      if (format.tile_tokens == quantized::kWideTiles[1]) {
        return function.template operator()<HeadDim, quantized::kWideTiles[1]>();
      }
    }
    function.template operator()<HeadDim, quantized::kNarrowTile>();
  });
}

}  // namespace longwave::video
