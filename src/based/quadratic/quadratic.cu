// The passes of passes.cuh pair by pair. With s = scale q . k, a pass sums rows of the other side,
// each with a coefficient:
//
//     value pass:  values' times (1 + s + s^2 / 2) gain'
//     key pass:    keys' times scale (1 + s) (gain gain' values . values' + last last')
//
// On tensor cores and for K up to 32, a token meets only its own group like that, and the rest
// through their moments (history.cuh).

#include <cstdint>
#include <optional>
#include <type_traits>

#include "based/dispatch.h"
#include "based/kernels.h"
#include "based/passes.cuh"
#include "based/quadratic/inter_group.cuh"
#include "based/quadratic/prefix.cuh"
#include "device/cp_async.cuh"
#include "device/global.cuh"
#include "device/mma.cuh"
#include "runtime/gpu_call.h"

namespace longwave::based {
namespace {
using namespace passes;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kOwnRows = kWarps * kFrag;
constexpr int kOtherRows = kWarpThreads;
constexpr int kOtherBlocks = kOtherRows / kFrag;

/// `keys` is the product of the two tokens' keys, and `values` that of their values.
template <Kind What>
__device__ float coefficient(const Pass& pass, float keys, float values, Factors own,
                             Factors other) {
  const float scale = pass.own.scale * pass.other.scale;
  const float s = scale * keys;
  if constexpr (What == Kind::kValues) {
    return (1 + s * (1 + 0.5F * s)) * other.gain;
  } else {
    return scale * (1 + s) * (own.gain * other.gain * values + own.last * other.last);
  }
}

/// The unit, a power of two, in which each of a lane's two rows counts its coefficients and sums.
/// It follows the largest coefficient so far, and so keeps them all in the range of fp16.
struct RowUnits {
  RowValues units{0x1p-120F, 0x1p-120F};

  template <int Blocks>
  __device__ void convert(Accumulator (&coefficients)[kOtherBlocks], Accumulator (&sums)[Blocks]) {
    constexpr unsigned kExponentBits = 0x7f800000;
    RowValues largest{};
#pragma unroll
    for (int i = 0; i < 8 * kOtherBlocks; ++i) {
      float& row = largest.x[row_half(i % 8)];
      row = fmaxf(row, fabsf(coefficients[i / 8][i % 8]));
    }
    RowValues inverse, change;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float power =
          __uint_as_float(__float_as_uint(row_max(largest.x[half])) & kExponentBits);
      const float unit = fmaxf(units.x[half], power * 0x1p-14F);
      inverse.x[half] = __frcp_rn(unit);
      change.x[half] = units.x[half] * inverse.x[half];
      units.x[half] = unit;
    }
    scale(coefficients, inverse);
    scale(sums, change);
  }
};

template <int KeyWidth>
constexpr bool kInGroups = KeyWidth <= kBasedMaxStateKeyDim;

struct PairParams {
  Pass pass;
  Summaries summaries;
};

template <class T, Kind What, int KeyWidth, int ValueWidth>
struct PairShared {
  Tile<T, kOwnRows, KeyWidth> own_keys;
  Tile<T, kOtherRows, KeyWidth> other_keys[2];
  Tile<T, kOtherRows, ValueWidth> other_values[2];
  Tile<T, What == Kind::kKeys ? kOwnRows : 8, ValueWidth> own_values;  ///< for a key pass only
  std::conditional_t<kInGroups<KeyWidth>, Slab<What>[2], char> slabs;
};

/// products += (the warp's rows of `own`) `other`^T, over their first `width` columns.
template <class T, int Width>
__device__ void add_products(Accumulator (&products)[kOtherBlocks],
                             const Tile<T, kOwnRows, Width>& own, int top,
                             const Tile<T, kOtherRows, Width>& other, int width) {
#pragma unroll
  for (int left = 0; left < Width; left += kFrag) {
    if (left < width) {
      const Fragment rows = load_fragment(own, top, left);
#pragma unroll
      for (int j = 0; j < kOtherBlocks; ++j) {
        mma<T>(products[j], rows, load_b_transposed(other, kFrag * j, left));
      }
    }
  }
}

/// sums += coefficients `other`, for the first `width` columns.
template <class T, int Width>
__device__ void add_rows(Accumulator (&sums)[Width / kFrag],
                         const Accumulator (&coefficients)[kOtherBlocks],
                         const Tile<T, kOtherRows, Width>& other, int width) {
  Fragment rounded[kOtherBlocks];
  round_to<T>(rounded, coefficients);
#pragma unroll
  for (int i = 0; i < Width / kFrag; ++i) {
    if (kFrag * i < width) {
#pragma unroll
      for (int j = 0; j < kOtherBlocks; ++j) {
        mma<T>(sums[i], rounded[j], load_b(other, kFrag * j, kFrag * i));
      }
    }
  }
}

/// A pass on tensor cores. A block owns 64 tokens of a head, 16 a warp, and streams the tokens that
/// they meet through two stages of 32.
///
/// Shared memory: 256 bytes for each of KeyWidth, and as many (144 in a value pass) for each of
/// ValueWidth, and 19 KB for a history; 97 KB at most.
template <class T, Kind What, int KeyWidth, int ValueWidth>
__global__ void __launch_bounds__(kThreads) pairs(const __grid_constant__ PairParams params) {
  const Pass& pass = params.pass;
  auto& shared = shared_memory<PairShared<T, What, KeyWidth, ValueWidth>>();
  // The tiles that meet the most tokens start first.
  const unsigned block = pass.for_keys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int head = static_cast<int>(block % pass.heads);
  const Stretch tile =
      Stretch::in_slot(pass.sequences, kOwnRows, static_cast<int>(block / pass.heads));
  const int length = tile.span.length;
  if (tile.spare()) {
    return;
  }
  const int warp_top = kFrag * warp_index();
  const int top = tile.top + warp_top;
  const auto place = [&](int token) -> TokenIndex {
    return {tile.span.batch, tile.span.first + min(token, length - 1), head};
  };
  const auto copy = [&](auto& to, const Channels<const void>& from, int first, int width) {
    // The stride of a single token need not be aligned.
    const std::int64_t stride = length > 1 ? from.token_stride() : 0;
    cp_async<kThreads>(to, from.at<T>(place(first)), stride, length - first, width,
                       static_cast<int>(threadIdx.x));
  };
  const auto fetch = [&](int stage, int first) {
    copy(shared.other_keys[stage], pass.other.keys, first, pass.key_dim);
    copy(shared.other_values[stage], pass.other.values, first, pass.value_dim);
    cp_async_commit();
  };

  const int group_top = kInGroups<KeyWidth> ? tile.top / kGroup * kGroup : 0;
  const int group_end = kInGroups<KeyWidth> ? min(group_top + kGroup, length) : length;
  const int begin = pass.for_keys ? tile.top : group_top;
  const int end = pass.for_keys ? group_end : min(tile.top + kOwnRows, length);
  copy(shared.own_keys, pass.own.keys, tile.top, pass.key_dim);
  if constexpr (What == Kind::kKeys) {
    copy(shared.own_values, pass.own.values, tile.top, pass.value_dim);
  }
  fetch(0, begin);
  const Factors own[2] = {pass.own.factors(place(top + row_of(0))),
                          pass.own.factors(place(top + row_of(2)))};

  Accumulator sums[(What == Kind::kKeys ? KeyWidth : ValueWidth) / kFrag] = {};
  RowValues totals{};
  RowUnits range;
  for (int first = begin, stage = 0; first < end; first += kOtherRows, stage ^= 1) {
    const Factors of_lane = pass.other.factors(place(first + lane_index()));
    cp_async_wait<0>();
    __syncthreads();
    if (first + kOtherRows < end) {
      fetch(stage ^ 1, first + kOtherRows);
    }

    Accumulator keys[kOtherBlocks] = {};
    Accumulator values[kOtherBlocks] = {};
    add_products(keys, shared.own_keys, warp_top, shared.other_keys[stage], pass.key_dim);
    if constexpr (What == Kind::kKeys) {
      add_products(values, shared.own_values, warp_top, shared.other_values[stage], pass.value_dim);
    }

    Accumulator coefficients[kOtherBlocks];
#pragma unroll
    for (int j = 0; j < kOtherBlocks; ++j) {
      coefficients[j] = generate([&](int e) {
        const int column = kFrag * j + column_of(e);
        const Factors other{__shfl_sync(kAllLanes, of_lane.gain, column),
                            __shfl_sync(kAllLanes, of_lane.last, column)};
        const int token = top + row_of(e);
        const int met = first + column;
        const bool meets = pass.for_keys ? token <= met && met < length : met <= token;
        const float c =
            meets ? coefficient<What>(pass, keys[j][e], values[j][e], own[row_half(e)], other) : 0;
        totals.x[row_half(e)] += c;
        return c;
      });
    }
    if constexpr (kIsFloat16<T>) {
      range.convert(coefficients, sums);
    }
    if constexpr (What == Kind::kKeys) {
      add_rows(sums, coefficients, shared.other_keys[stage], pass.key_dim);
    } else {
      add_rows(sums, coefficients, shared.other_values[stage], pass.value_dim);
    }
  }

  RowValues gains = kIsFloat16<T> ? range.units : RowValues{1, 1};
  if constexpr (kInGroups<KeyWidth>) {
    if (const float* moments = params.summaries.history(pass, tile, head)) {
      scale(sums, gains);
      gains = {1, 1};
      const History<T, What, kWarps> history{pass, moments, shared.own_keys, shared.slabs,
                                             warp_top};
      if constexpr (What == Kind::kKeys) {
        history.add_keys(sums, shared.own_values, own);
      } else {
        history.add_values(sums, totals);
      }
    }
  }
  if (What == Kind::kValues && pass.divides) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float denominator = row_sum(totals.x[half]) + kDenominatorEpsilon;
      gains.x[half] /= denominator;
      if (const int token = top + row_of(2 * half); token < length && column_of(0) == 0) {
        pass.save_denominator(place(token), denominator);
      }
    }
  }
  scale(sums, gains);
  store_rows(sums, pass.result.at<T>(place(top)), pass.result.token_stride(), length - top,
             What == Kind::kKeys ? pass.key_dim : pass.value_dim);
}

struct Fp32Params {
  Pass pass;
  WarpPerToken grid;
};

/// The product of two rows, taken by a warp.
__device__ float dot(const float* a, const float* b, int width) {
  float sum = 0;
  for (int i = lane_index(); i < width; i += kWarpThreads) {
    sum += a[i] * b[i];
  }
  return sum_over_lanes(sum);
}

/// A pass on CUDA cores. A warp owns a token, and its lanes share the channels. No shared memory.
template <Kind What>
__global__ void __launch_bounds__(WarpPerToken::kThreads)
    pairs_in_fp32(const __grid_constant__ Fp32Params params) {
  constexpr bool kKeyPass = What == Kind::kKeys;
  constexpr int kPerLane = (kKeyPass ? kBasedMaxKeyDim : kBasedMaxValueDim) / kWarpThreads;
  const Pass& pass = params.pass;
  if (params.grid.idle()) {
    return;
  }
  const TokenIndex own = params.grid.place();
  const Span span = pass.sequences[pass.sequences.find(own.batch, own.token)];
  if (own.token < span.first || own.token >= span.first + span.length) {
    return;
  }
  const int width = kKeyPass ? pass.key_dim : pass.value_dim;
  const int end = pass.for_keys ? span.first + span.length : own.token + 1;

  float sums[kPerLane] = {};
  float total = 0;
  for (int token = pass.for_keys ? own.token : span.first; token < end; ++token) {
    const TokenIndex other{own.batch, token, own.head};
    const float* keys = pass.other.keys.at<float>(other);
    const float* values = pass.other.values.at<float>(other);
    const float c = coefficient<What>(
        pass, dot(pass.own.keys.at<float>(own), keys, pass.key_dim),
        kKeyPass ? dot(pass.own.values.at<float>(own), values, pass.value_dim) : 0,
        pass.own.factors(own), pass.other.factors(other));
    total += c;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (const int column = kWarpThreads * i + lane_index(); column < width) {
        sums[i] += c * (kKeyPass ? keys : values)[column];
      }
    }
  }

  const float denominator = pass.divides ? total + kDenominatorEpsilon : 1;
  if (lane_index() == 0) {
    pass.save_denominator(own, denominator);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (const int column = kWarpThreads * i + lane_index(); column < width) {
      *pass.result.at<float>(own, column) = sums[i] / denominator;
    }
  }
}

/// Calls `function.operator()<Width>()` with the narrower of two widths that holds `size`.
template <int Narrow, int Wide, class Function>
void with_width(int size, Function function) {
  if (size <= Narrow) {
    function.template operator()<Narrow>();
  } else {
    function.template operator()<Wide>();
  }
}

template <Kind What, class T>
void launch_on_tensor_cores(const Pass& pass, const Summaries& summaries, GpuCall& call) {
  with_width<kBasedMaxStateKeyDim, kBasedMaxKeyDim>(pass.key_dim, [&]<int KeyWidth>() {
    with_width<128, kBasedMaxValueDim>(pass.value_dim, [&]<int ValueWidth>() {
      call.launch(pairs<T, What, KeyWidth, ValueWidth>,
                  {.grid = Stretch::slots(pass.sequences, kOwnRows) * pass.heads,
                   .threads = kThreads,
                   .shared_bytes = sizeof(PairShared<T, What, KeyWidth, ValueWidth>)},
                  PairParams{pass, summaries});
    });
  });
}

template <Kind What>
void launch_pass(const Pass& pass, const Summaries& summaries, const TensorView& v, GpuCall& call) {
  const WarpPerToken grid(v);
  if (grid.count == 0 || pass.sequences.count == 0) {
    return;
  }
  if (v.dtype == DType::kFloat32) {
    call.launch(pairs_in_fp32<What>, {.grid = grid.blocks(), .threads = WarpPerToken::kThreads},
                Fp32Params{pass, grid});
  } else {
    with_element_type(v.dtype,
                      [&]<class T>() { launch_on_tensor_cores<What, T>(pass, summaries, call); });
  }
}

/// Empty where a pass meets all its tokens pair by pair.
Summaries summaries_for(const Pass& pass, DType dtype, const std::optional<TensorView>& before,
                        const std::optional<TensorView>& after, GpuCall& call) {
  if (dtype == DType::kFloat32 || pass.key_dim > kBasedMaxStateKeyDim) {
    return {};
  }
  return prepare_summaries(pass, dtype, States(before), States(after), call);
}

}  // namespace

void launch_quadratic(const BasedArgs& args, GpuCall& call) {
  const Pass o = output_pass(args);
  const Summaries past = summaries_for(o, args.v.dtype, args.initial_state, args.final_state, call);
  launch_pass<Kind::kValues>(o, past, args.v, call);
}

void launch_quadratic(const BasedBackwardArgs& args, GpuCall& call) {
  const auto [d_q, d_k, d_v] = prepare_gradient_passes(args, call);
  const Summaries past = summaries_for(d_q, args.v.dtype, args.initial_state, std::nullopt, call);
  launch_pass<Kind::kKeys>(d_q, past, args.v, call);
  const Summaries future =
      summaries_for(d_k, args.v.dtype, args.d_final_state, args.d_initial_state, call);
  launch_pass<Kind::kKeys>(d_k, future, args.v, call);
  launch_pass<Kind::kValues>(d_v, future, args.v, call);
}

}  // namespace longwave::based
