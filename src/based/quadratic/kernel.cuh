// The quadratic form: the passes of passes.cuh as in FlashAttention. With s = scale q . k, a pass
// sums source rows, each with a coefficient:
//
//     value pass:  values' times (1 + s + s^2 / 2) gain'
//     key pass:    keys' times scale (1 + s) (gain gain' values . values' + last last')
//
// A block has 64 target tokens of one head and pass. The backward passes share a launch.
//
// Roles      Four warps, which all load, and compute 16 target tokens each on mma.sync.
// Shared     The targets, and a cp.async pipeline of source tokens: 97 KB at most.
// Barriers   One __syncthreads per mainloop iteration.
#pragma once

#include "based/passes.cuh"
#include "based/plan.h"
#include "device/cp_async.cuh"
#include "device/global.cuh"
#include "device/mma.cuh"
#include "device/sync.cuh"

namespace longwave::based::passes {

inline constexpr int kQuadraticThreads = kQuadraticTile / kFrag * kWarpThreads;

/// `keys` is the dot product of the two tokens' keys, and `values` that of their values.
template <Kind What>
__device__ float coefficient(const Pass& pass, float keys, float values, Factors target,
                             Factors source) {
  const float scale = pass.target.scale * pass.source.scale;
  if constexpr (What == Kind::kValues) {
    return fmaf(fmaf(keys, scale * scale / 2, scale), keys, 1) * source.gain;
  } else {
    return fmaf(keys, scale * scale, scale) *
           (target.gain * source.gain * values + target.last * source.last);
  }
}

/// The power of two by which the coefficients and the accumulator of each of a lane's two rows are
/// divided. Like the running maximum of online softmax, it follows the largest coefficient so far,
/// which keeps them all in the range of fp16.
struct RowScales {
  RowValues descales{0x1p-120F, 0x1p-120F};

  /// Returns the factors for the accumulators.
  template <int Frags>
  __device__ RowValues rescale(Accumulator (&coefficients)[Frags]) {
    constexpr unsigned kExponentBits = 0x7f800000;
    RowValues largest{};
#pragma unroll
    for (int i = 0; i < 8 * Frags; ++i) {
      float& row = largest.x[row_half(i % 8)];
      row = fmaxf(row, fabsf(coefficients[i / 8][i % 8]));
    }
    RowValues inverse, change;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float power =
          __uint_as_float(__float_as_uint(row_max(largest.x[half])) & kExponentBits);
      const float descale = fmaxf(descales.x[half], power * 0x1p-14F);
      inverse.x[half] = __frcp_rn(descale);
      change.x[half] = descales.x[half] * inverse.x[half];
      descales.x[half] = descale;
    }
    scale(coefficients, inverse);
    return change;
  }
};

template <class Element, int KeyWidth, int ValueWidth>
struct QuadraticTraits {
  using T = Element;
  static constexpr int kKeyWidth = KeyWidth;
  static constexpr int kValueWidth = ValueWidth;
  /// Narrow heads take so little time a token that the latency of loads would set the pace.
  static constexpr bool kIsNarrow = is_narrow_head(KeyWidth, ValueWidth);
  static constexpr int kStages = kIsNarrow ? 4 : 2;
  static constexpr int kSourceRows = kIsNarrow ? 64 : 32;
};

template <class C>
struct QuadraticStorage {
  using T = typename C::T;

  Tile<T, C::kSourceRows, C::kKeyWidth> source_keys[C::kStages];
  Tile<T, C::kSourceRows, C::kValueWidth> source_values[C::kStages];
  float gains[C::kStages][C::kSourceRows];
  float lasts[C::kStages][C::kSourceRows];
  Tile<T, kQuadraticTile, C::kKeyWidth> target_keys;
  Tile<T, kQuadraticTile, C::kValueWidth> target_values;  ///< last, as only a key pass has them
};

/// Narrow tiles are filled with zeros, which cost less than a branch.
template <int Width>
__device__ bool has_columns(int left, int width) {
  return Width <= 64 || left < width;
}

/// products += (the warp's rows of `target`) `source`^T, over their first `width` columns.
template <class T, int Frags, int Width>
__device__ void gemm_scores(Accumulator (&products)[Frags],
                            const Tile<T, kQuadraticTile, Width>& target,
                            const Tile<T, kFrag * Frags, Width>& source, int width) {
#pragma unroll
  for (int left = 0; left < Width; left += kFrag) {
    if (has_columns<Width>(left, width)) {
      const Fragment rows = load_fragment(target, kFrag * warp_index(), left);
#pragma unroll
      for (int j = 0; j < Frags; ++j) {
        mma<T>(products[j], rows, load_b_transposed(source, kFrag * j, left));
      }
    }
  }
}

/// acc += coefficients `source`, for the first `width` columns.
template <class T, int Frags, int Width>
__device__ void gemm_accumulate(Accumulator (&acc)[Width / kFrag],
                                const Fragment (&coefficients)[Frags],
                                const Tile<T, kFrag * Frags, Width>& source, int width) {
#pragma unroll
  for (int i = 0; i < Width / kFrag; ++i) {
    if (has_columns<Width>(kFrag * i, width)) {
#pragma unroll
      for (int j = 0; j < Frags; ++j) {
        mma<T>(acc[i], coefficients[j], load_b(source, kFrag * j, kFrag * i));
      }
    }
  }
}

/// A thread's copies from one head of a tensor, to one tile after the other.
template <class T, int Rows, int Width>
class TileLoader {
 public:
  /// `tokens` exist from `first` on.
  __device__ TileLoader(const Channels<const void>& from, const TokenIndex& first, int tokens)
      // The stride of a single token need not be aligned.
      : stride_(tokens > 1 ? from.token_stride() : 0),
        next_(from.at<T>(first) + thread() / (Width / 8) * stride_ + thread() % (Width / 8) * 8) {}

  __device__ void load(Tile<T, Rows, Width>& to, int tokens, int columns) {
    cp_async_own<kQuadraticThreads>(to, next_, stride_, tokens, columns, thread());
    next_ += Rows * stride_;
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  std::int64_t stride_;
  const T* next_;
};

template <class C, Kind What>
class QuadraticTile {
 public:
  __device__ QuadraticTile(const Pass& pass, const TokenRange& tile, int head)
      : pass_(pass), tile_(tile), head_(head) {}

  __device__ __forceinline__ void run() {
    const int length = tile_.span.length;
    const int end = pass_.for_keys ? length : min(tile_.top + kQuadraticTile, length);
    const int steps = ceil_div(end - begin_, C::kSourceRows);
    load_targets(shared().target_keys, pass_.target.keys, key_dim_);
    if constexpr (What == Kind::kKeys) {
      load_targets(shared().target_values, pass_.target.values, value_dim_);
    }
    pdl_wait_and_launch_dependents();  // for the Factors
    const Factors target[2] = {pass_.target.factors(place(top_ + row_of(0))),
                               pass_.target.factors(place(top_ + row_of(2)))};
    constexpr int kPrefetch = C::kStages - 1;
#pragma unroll 1
    for (int step = -kPrefetch; step < steps; ++step) {
      if (step >= 0) {
        cp_async_wait<kPrefetch - 1>();
        __syncthreads();
      }
      if (const int ahead = step + kPrefetch; ahead < steps) {
        load_sources(static_cast<unsigned>(ahead) % C::kStages, ahead);
      }
      cp_async_commit();
      if (step >= 0 && top_ < length) {
        add_sources(static_cast<unsigned>(step) % C::kStages, begin_ + step * C::kSourceRows,
                    target);
      }
    }
    epilogue();
  }

 private:
  using T = typename C::T;
  static constexpr int kSourceFrags = C::kSourceRows / kFrag;

  __device__ static QuadraticStorage<C>& shared() { return shared_memory<QuadraticStorage<C>>(); }

  [[nodiscard]] __device__ TokenIndex place(int token) const {
    return {tile_.span.batch, tile_.span.first + min(token, tile_.span.length - 1), head_};
  }

  template <int Width>
  __device__ void load_targets(Tile<T, kQuadraticTile, Width>& to, const Channels<const void>& from,
                               int columns) const {
    const int tokens = tile_.span.length - tile_.top;
    TileLoader<T, kQuadraticTile, Width>(from, place(tile_.top), tokens).load(to, tokens, columns);
  }

  /// Tokens past the end get factors of zero, and so need no mask.
  __device__ void load_sources(unsigned stage, int step) {
    const int tokens = tile_.span.length - begin_ - step * C::kSourceRows;
    keys_.load(shared().source_keys[stage], tokens, key_dim_);
    values_.load(shared().source_values[stage], tokens, value_dim_);
    if (const int row = static_cast<int>(threadIdx.x); row < C::kSourceRows) {
      const bool exists = row < tokens;
      if (factors_ != nullptr) {
        const Factors* from = factors_ + (exists ? step * C::kSourceRows + row : 0);
        cp_async(shared().gains[stage][row], &from->gain, exists);
        cp_async(shared().lasts[stage][row], &from->last, exists);
      } else {
        shared().gains[stage][row] = exists ? pass_.source.common.gain : 0;
        shared().lasts[stage][row] = exists ? pass_.source.common.last : 0;
      }
    }
  }

  /// `first` is the stage's first token.
  __device__ __forceinline__ void add_sources(unsigned stage, int first,
                                              const Factors (&target)[2]) {
    const auto& source_keys = shared().source_keys[stage];
    const auto& source_values = shared().source_values[stage];
    Accumulator keys[kSourceFrags] = {};
    Accumulator values[kSourceFrags] = {};
    gemm_scores(keys, shared().target_keys, source_keys, key_dim_);
    if constexpr (What == Kind::kKeys) {
      gemm_scores(values, shared().target_values, source_values, value_dim_);
    }
    Accumulator coefficients[kSourceFrags];
#pragma unroll
    for (int j = 0; j < kSourceFrags; ++j) {
      const auto gains = ColumnValues::load(shared().gains[stage] + kFrag * j);
      const auto lasts = ColumnValues::load(shared().lasts[stage] + kFrag * j);
      coefficients[j] = generate([&](int e) {
        return coefficient<What>(pass_, keys[j][e], values[j][e], target[row_half(e)],
                                 {gains[e], lasts[e]});
      });
    }
    if (first + C::kSourceRows > tile_.top && first < tile_.top + kQuadraticTile) {
      apply_causal_mask(coefficients, first);
    }
    if constexpr (kIsFloat16<T>) {
      const RowValues change = row_scales_.rescale(coefficients);
      scale(acc_, change);
      scale(totals_, change);
    }
    Fragment rounded[kSourceFrags];
    round_to<T>(rounded, coefficients);
    if constexpr (What == Kind::kKeys) {
      gemm_accumulate(acc_, rounded, source_keys, key_dim_);
    } else {
      gemm_accumulate(acc_, rounded, source_values, value_dim_);
      // The denominator sums the weights as the numerator has them: rounded.
      const Pair ones = pack<T>(1, 1);
#pragma unroll
      for (const Fragment& weights : rounded) {
        mma<T>(totals_[0], weights, FragmentB{ones, ones, ones, ones});
      }
    }
  }

  __device__ void apply_causal_mask(Accumulator (&coefficients)[kSourceFrags], int first) const {
    const int direction = pass_.for_keys ? 1 : -1;
    const int lead = (first + column_of(0) - top_ - row_of(0)) * direction;
#pragma unroll
    for (int j = 0; j < kSourceFrags; ++j) {
      coefficients[j] = generate([&](int e) {
        const int offset = kFrag * j + e % 2 + 8 * (e / 4 - row_half(e));
        return lead + offset * direction >= 0 ? coefficients[j][e] : 0;
      });
    }
  }

  __device__ void epilogue() {
    const int rows = tile_.span.length - top_;
    RowValues gains = kIsFloat16<T> ? row_scales_.descales : RowValues{1, 1};
    if (What == Kind::kValues && pass_.divides) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float denominator = totals_[0][2 * half] * gains.x[half] + kDenominatorEpsilon;
        gains.x[half] /= denominator;
        if (row_of(2 * half) < rows && column_of(0) == 0) {
          pass_.save_denominator(place(top_ + row_of(2 * half)), denominator);
        }
      }
    }
    scale(acc_, gains);
    store_rows(acc_, pass_.result.at<T>(place(top_)), pass_.result.token_stride(), rows,
               What == Kind::kKeys ? key_dim_ : value_dim_);
  }

  const Pass& pass_;
  const TokenRange& tile_;
  int head_;
  int key_dim_ = pass_.key_dim;
  int value_dim_ = pass_.value_dim;
  int begin_ = pass_.for_keys ? tile_.top : 0;  ///< the first source token
  TileLoader<T, C::kSourceRows, C::kKeyWidth> keys_{pass_.source.keys, place(begin_),
                                                    tile_.span.length - begin_};
  TileLoader<T, C::kSourceRows, C::kValueWidth> values_{pass_.source.values, place(begin_),
                                                        tile_.span.length - begin_};
  const Factors* factors_ = pass_.source.address_of_factors(place(begin_));
  int top_ = tile_.top + kFrag * warp_index();  ///< the warp's first token
  Accumulator acc_[(What == Kind::kKeys ? C::kKeyWidth : C::kValueWidth) / kFrag] = {};
  Accumulator totals_[1] = {};  ///< the row sums of a value pass, in every column
  RowScales row_scales_;
};

/// Any key passes, and then one value pass.
struct QuadraticParams {
  Pass passes[3];
  int count;
};

/// The grid is (tiles x heads, passes).
template <class C>
__global__ void __launch_bounds__(kQuadraticThreads, C::kIsNarrow ? 4 : 1)
    quadratic_mma(const __grid_constant__ QuadraticParams params) {
  const Pass& pass = params.passes[blockIdx.y];
  // The tiles with the longest mainloops start first.
  const unsigned block = pass.for_keys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int head = static_cast<int>(block % pass.heads);
  const TokenRange tile =
      TokenRange::in_slot(pass.sequences, kQuadraticTile, static_cast<int>(block / pass.heads));
  if (tile.empty()) {
    pdl_wait();  // so that it cannot complete before the kernel ahead of it
  } else if (blockIdx.y + 1 == gridDim.y) {
    QuadraticTile<C, Kind::kValues>(pass, tile, head).run();
  } else {
    QuadraticTile<C, Kind::kKeys>(pass, tile, head).run();
  }
}

}  // namespace longwave::based::passes
