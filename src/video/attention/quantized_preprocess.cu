// The kernels ahead of attention to 8-bit frames. They overlap the scheduler's, and each other, by
// programmatic dependent launch.
//
// quantize_chunk     stores the chunk's keys and values in the workspace, as frames of the cache.
// quantize_queries   gives each query one scale. It also multiplies the queries, still in 16 bits,
//                    by each frame's centre: that term can be large, and must be exact.

#include <numbers>

#include "device/mma.cuh"
#include "device/sync.cuh"
#include "video/attention/launch.cuh"
#include "video/attention/quantized_operands.cuh"

namespace longwave::video {
namespace {

using quantized::kCoreBytes;
using quantized::kCoreRows;

__global__ void __launch_bounds__(quantized::kQuantizeThreads, 2)
    quantize_chunk(const __grid_constant__ quantized::Quantizer quantizer) {
  pdl_launch_dependents();
  const quantized::TileIndex index = quantizer.index();
  quantizer.run(index, index.frame);
  pdl_wait();  // so that it cannot complete before the scheduler
}

struct QueryParams {
  QuantizedParams call;
  Strided q;
  float scale;  ///< in base 2
};

/// A warp's 16 queries. Of each 64 channels a lane has 16 adjacent ones, in its two rows.
template <class T, int HeadDim>
class QueryRows {
 public:
  __device__ QueryRows(const QueryParams& params, int request, int head, int top)
      : params_(params), request_(request), head_(head), top_(top) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = top + row_of(2 * row);
      load(rows_[row], params.q.at<T>(request, token, head), token < problem().queries);
    }
  }

  __device__ void quantize() const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Pair both = 0;
#pragma unroll
      for (int i = 0; i < 8 * kParts; ++i) {
        both = larger_magnitude_bits(both, rows_[row][i / 8].pair(i % 8));
      }
      unsigned largest = max(magnitude_bits(unpack<T>(both).x), magnitude_bits(unpack<T>(both).y));
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      const float scale = quantized::scale_of(__uint_as_float(largest));

      const std::int64_t first = problem().flat_row(request_, head_, top_ + kCoreRows * row);
      // The codes take the sign of the softmax scale, so the largest score has the largest logit.
      const float inverse = copysignf(1 / scale, params_.scale);
      auto* to = reinterpret_cast<uint4*>(params_.call.queries + first * HeadDim) + row_of(0);
      unsigned norm = 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint4 codes = round_to_int8([&](int i) { return rows_[row][part][i]; }, inverse);
        to[channel_of(part) / kCoreBytes * kCoreRows] = codes;
        norm += __vsads4(codes.x, 0) + __vsads4(codes.y, 0) + __vsads4(codes.z, 0) +
                __vsads4(codes.w, 0);
      }
      params_.call.query_factors[first + row_of(0)] = {scale * fabsf(params_.scale),
                                                       quantized::kLargestCode * row_sum(norm)};
    }
  }

  /// Eight frames at a time are the columns of an MMA. Its inner dimension may have any order.
  __device__ void store_biases() const {
    const QuantizedParams& call = params_.call;
    const int visible = problem().lists[request_].visible();
    const int frames = visible + call.chunk_frames;
    const auto frame_at = [&](int index) {
      return index < visible ? problem().frames_of(request_)[index] : Frame{index - visible, 0};
    };
#pragma unroll 2
    for (int first = 0; first < frames; first += 8) {
      const int own = first + row_of(0);
      const Frame frame = frame_at(own);
      Row centre;
      load(centre,
           (own < visible ? call.past : call.own).centres.at<T>(request_, frame.slot, head_),
           own < frames);
      float products[4] = {};
#pragma unroll
      for (int i = 0; i < 8 * kParts; i += 2) {
        const auto pair = [&](const Row& row, int j) { return row[i / 8].pair(i % 8 + j); };
        mma_half<T>(products,
                    {pair(rows_[0], 0), pair(rows_[1], 0), pair(rows_[0], 1), pair(rows_[1], 1)},
                    pair(centre, 0), pair(centre, 1));
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float bias = __shfl_sync(kAllLanes, frame.bias, 4 * column_of(e));
        if (const int index = first + column_of(e); index < frames) {
          call.biases_of(request_, head_, index)[top_ + row_of(e)] =
              fmaf(products[e], params_.scale, bias);
        }
      }
    }
  }

 private:
  static constexpr int kParts = HeadDim / 64;
  using Row = Sixteen<T>[kParts];

  [[nodiscard]] __device__ const Problem& problem() const { return params_.call.problem; }
  __device__ static int channel_of(int part) { return 64 * part + lane_index() % 4 * kCoreBytes; }

  __device__ void load(Row& row, const T* from, bool exists) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      row[part].load(from + channel_of(part), exists ? problem().head_dim - channel_of(part) : 0);
    }
  }

  const QueryParams& params_;
  int request_, head_, top_;
  Row rows_[2];
};

constexpr int kQueryThreads = kRowPadding / kFrag * kWarpThreads;

/// A block takes 128 padded rows of one head.
template <class T, int HeadDim>
__global__ void __launch_bounds__(kQueryThreads)
    quantize_queries(const __grid_constant__ QueryParams params) {
  pdl_launch_dependents();
  const Problem& problem = params.call.problem;
  const unsigned tiles = problem.rows / kRowPadding;
  const unsigned tile = blockIdx.x / problem.heads;
  const QueryRows<T, HeadDim> rows(params, tile / tiles, blockIdx.x % problem.heads,
                                   tile % tiles * kRowPadding + warp_index() * kFrag);
  rows.quantize();
  pdl_wait();
  rows.store_biases();
}

}  // namespace

QuantizedParams prepare_quantized(const QuantizedCall& args, const Tiling& tiling, GpuCall& call) {
  const auto [batch, tokens, heads, head_dim, unused] = args.q.shape;
  const quantized::Format format(args.frame_tokens, head_dim);
  const std::int64_t frames = tokens / args.frame_tokens;
  const auto allocate = [&, shape = args.q.shape](DType dtype, std::int64_t width) {
    return call.allocate_like(
        TensorView::dense(nullptr, dtype, args.q.device, {shape[0], frames, shape[2], width}));
  };
  const quantized::MutablePools own{allocate(DType::kUInt8, format.key_bytes()),
                                    allocate(DType::kUInt8, format.value_bytes()),
                                    allocate(args.q.dtype, head_dim)};
  const quantized::Quantizer quantizer(args.k, args.v, args.frame_tokens, own);

  std::optional<QuantizedParams> params;
  with_row_type(args.q, [&]<class T, int HeadDim> {
    const Problem problem = make_problem<HeadDim>(args, tiling, call);
    const std::int64_t rows = problem.flat_row(problem.batch, 0, 0);
    params = {.problem = problem,
              .format = format,
              .past = quantized::StridedPools<const void>(
                  quantized::Pools{args.k_past, args.v_past, args.key_centres}),
              .own = quantized::StridedPools<const void>(own),
              .queries = call.allocate<std::uint8_t>(rows * HeadDim),
              .query_factors = call.allocate<float2>(rows),
              .biases = call.allocate<float>(rows * (problem.table_width + frames)),
              .chunk_frames = static_cast<int>(frames),
              .outputs = outputs_of(args),
              .is_half = kIsFloat16<T>};
    call.launch(quantize_chunk, quantizer.shape(true), quantizer);
    call.launch(
        quantize_queries<T, HeadDim>,
        {.grid = static_cast<unsigned>(rows / kRowPadding), .threads = kQueryThreads, .pdl = true},
        QueryParams{*params, Strided(args.q), args.scale * std::numbers::log2e_v<float>});
  });
  return *params;
}

}  // namespace longwave::video
