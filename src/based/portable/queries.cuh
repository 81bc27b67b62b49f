// The outputs of 32 tokens of a chunk, in one warp.
#pragma once

#include "based/portable/chunk.cuh"
#include "device/global.cuh"

namespace longwave::based {

inline constexpr int kSpanBlocks = 2;
inline constexpr int kSpan = kSpanBlocks * kBlock;

template <class T>
class Queries {
 public:
  /// Takes the queries from `first` on.
  __device__ Queries(const KeyTile<T>& q, const KeyTile<T>& k, int first, float scale)
      : first_(first), scale_(scale) {
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      q_[i] = load_block(q, first + kBlock * i, 0);
      one_[i] = weight_scale_[i] = {1, 1};
    }
    if constexpr (kIsFloat16<T>) {
      fit_to_range(largest_key(k));
    }
  }

  /// Adds all tokens before the chunk. Comes before `add_chunk`.
  __device__ void add_history(const RoundedMoments<T>& moments) {
    // Columns are dimensions here, two a lane: even rotations move lanes, odd ones also halves.
    Dimensions rotated[kSpanBlocks][2][kShifts];
    Pair one[kSpanBlocks][2];
#pragma unroll
    for (int n = 0; n < 2 * kSpanBlocks; ++n) {
      const int i = n / 2;
      const int row = n % 2;
      Dimensions(&x)[kShifts] = rotated[i][row];
      one[i][row] = pack<T>(one_[i].x[row], one_[i].x[row]);
      x[0] = {q_[i].pairs[row], q_[i].pairs[row + 2]};
      if constexpr (kIsFloat16<T>) {
        x[0] = {multiply<T>(x[0].low, one[i][row]), multiply<T>(x[0].high, one[i][row])};
      }
#pragma unroll
      for (int shift = 2; shift < kShifts; shift += 2) {
        x[shift] = x[0].from_lane(lane_index() % 4 + shift / 2, 4);
        x[shift - 1] = {__funnelshift_r(x[shift - 2].low, x[shift].low, 16),
                        __funnelshift_r(x[shift - 2].high, x[shift].high, 16)};
      }
    }
#pragma unroll
    for (int block = 0; block < 2 * kShifts; ++block) {
      const int shift = block / 2;
      Fragment v[kSliceBlocks];
      load_values(v, moments.values, kBlock * block);
      const auto* totals = reinterpret_cast<const Pair*>(moments.totals + kBlock * block);
#pragma unroll
      for (int i = 0; i < kSpanBlocks; ++i) {
        Dimensions rows[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const Features f =
              features_of<T>(rotated[i][row][0], rotated[i][row][shift], shift, one[i][row]);
          rows[row] = block % 2 == 0 ? f.near : f.far;
        }
        sums_[i].add<T>({rows[0].low, rows[1].low, rows[0].high, rows[1].high}, v,
                        totals[column_of(0) / 2], totals[column_of(4) / 2]);
      }
    }
    if constexpr (kIsFloat16<T>) {
#pragma unroll
      for (int i = 0; i < kSpanBlocks; ++i) {
        const auto rescale = [&](float unit) -> RowValues {
          return {unit * unfit(one_[i].x[0] * one_[i].x[0]) * weight_scale_[i].x[0],
                  unit * unfit(one_[i].x[1] * one_[i].x[1]) * weight_scale_[i].x[1]};
        };
        sums_[i].scale_rows(rescale(moments.unit.x), rescale(moments.unit.y));
      }
    }
  }

  /// Adds the chunk's own tokens, up to each query's.
  __device__ void add_chunk(const KeysAndValues<T>& chunk) {
#pragma unroll 1
    for (int token = 0; token < first_; token += kSpan) {
      add_span<false>(chunk, token);
    }
    add_span<true>(chunk, first_);
  }

  /// `chunk_rows` is the output of the chunk's first token, of which `tokens` exist.
  __device__ void store(T* chunk_rows, std::int64_t stride, int tokens, int columns,
                        bool use_norm) {
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      RowValues factor;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float unit = weight_scale_[i].x[row];
        factor.x[row] = __fdividef(1, use_norm ? sums_[i].totals[2 * row] + kEpsilon * unit : unit);
      }
      scale(sums_[i].values, factor);
      const int first = first_ + kBlock * i;
      store_rows(sums_[i].values, chunk_rows + first * stride, stride, tokens - first, columns);
    }
  }

 private:
  static constexpr float kEpsilon = 1e-6F;

  __device__ void fit_to_range(float largest_key) {
#pragma unroll
    for (int n = 0; n < 2 * kSpanBlocks; ++n) {
      const Pair* q = q_[n / 2].pairs + n % 2;
      const float largest = row_max(larger_half(larger_magnitudes(q[0], q[2])));
      const float root_of_bound = 1 + fabsf(scale_) * kKeyDim * largest * largest_key;
      one_[n / 2].x[n % 2] = fit_vector(largest);
      weight_scale_[n / 2].x[n % 2] = fit<14>(root_of_bound * root_of_bound);
    }
  }

  template <bool OwnSpan>
  __device__ void add_span(const KeysAndValues<T>& chunk, int first_key) {
    Fragment weights[kSpanBlocks][kSpanBlocks];
#pragma unroll
    for (int j = 0; j < kSpanBlocks; ++j) {
      const Fragment k = load_block(chunk.k, first_key + kBlock * j, 0);
#pragma unroll
      for (int i = OwnSpan ? j : 0; i < kSpanBlocks; ++i) {
        Accumulator dots{};
        mma_abt<T>(dots, q_[i], k);
        weights[j][i] = round_to<T>(generate([&](int e) {
          const float unit = weight_scale_[i][e];
          const float linear = unit * scale_;
          const float weight = fmaf(fmaf(dots.x[e], linear * scale_ / 2, linear), dots.x[e], unit);
          return OwnSpan && i == j && column_of(e) > row_of(e) ? 0 : weight;
        }));
      }
    }
#pragma unroll
    for (int j = 0; j < kSpanBlocks; ++j) {
      Fragment v[kSliceBlocks];
      load_values(v, chunk.v, first_key + kBlock * j);
#pragma unroll
      for (int i = OwnSpan ? j : 0; i < kSpanBlocks; ++i) {
        sums_[i].add<T>(weights[j][i], v);
      }
    }
  }

  Fragment q_[kSpanBlocks];
  WeightedSums sums_[kSpanBlocks] = {};
  RowValues one_[kSpanBlocks];
  /// Weights and sums are too large by this power of two, which keeps fp16 weights in range.
  RowValues weight_scale_[kSpanBlocks];
  int first_;
  float scale_;
};

}  // namespace longwave::based
