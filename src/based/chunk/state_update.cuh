// M += f(keys)^T (values, last column), for one chunk.
//
// The features are the A operands, with tokens as their columns. The warpgroup first transposes the
// keys into shared memory, centred and scaled. A fragment of features is then the product of two
// that ldmatrix loads.
#pragma once

#include "based/chunk/state.cuh"

namespace longwave::based {

/// Backwards in time the chunk's keys are queries, which the centre reaches through their gains.
/// With spare registers the mma.sync loop is unrolled, to hide the latency of its loads.
template <class C, bool Backwards, bool HasSpareRegisters = false>
class StateUpdate {
 public:
  using T = typename C::T;

  /// `centre` is that of the lane's channel.
  __device__ StateUpdate(StateAccumulator<C>& state, float centre, const ChunkStage<C>& chunk,
                         StateScratch<C>& scratch)
      : state_(state), centre_(centre), chunk_(chunk), scratch_(scratch) {}

  /// Forwards `last_column` holds ones; backwards this function fills it with the offsets.
  __device__ __forceinline__ void run(int tokens, float scale, LastColumn<C>& last_column) {
    if constexpr (Backwards) {
      transpose_queries(scale, last_column);
    } else {
      transpose_keys(tokens);
    }
    sync_state_warpgroup();
    add_features(last_column);
  }

 private:
  using Arch = typename C::Arch;
  using Keys = TransposedKeys<C>;
  using Row = typename Keys::Row;

  /// Of the warp's features of one block, for 16 tokens. The last block has the tail's too.
  struct Factors {
    Fragment x, y;
    Fragment tail_x, tail_y;
    Pair constant[2];
  };

  /// ptxas serialises a loop that leaves the GEMMs of only some of its accumulators in flight.
  /// Where it allows a loop, the smaller code gains more than unrolling does.
  static constexpr int kUnroll = !kIsSm90<Arch>           ? (HasSpareRegisters ? 4 : 1)
                                 : C::kFeatureBlocks == 1 ? 2
                                                          : kChunk / kFrag;

  /// A warp transposes 32 tokens, and a thread sets the factors of one of them.
  [[nodiscard]] __device__ int first_token() const { return kWarpThreads * state_.warp; }
  [[nodiscard]] __device__ int own_token() const { return first_token() + lane_index(); }

  [[nodiscard]] __device__ float centre_of(int channel) const {
    return __shfl_sync(kAllLanes, centre_, channel);
  }

  __device__ static void store(Row* rows, int token, const Fragment& frag) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<Pair*>(&rows[row_of(2 * i)][token + column_of(2 * i)]) = frag.pairs[i];
    }
  }

  /// Calls `visit(fragment, first dimension, first token)` for the warp's transposed keys, once no
  /// warp reads those of the previous chunk any more.
  template <class Visit>
  __device__ void for_each_transposed(Visit visit) const {
    Fragment frags[C::kKeyFrags][2];
#pragma unroll
    for (int i = 0; i < 2 * C::kKeyFrags; ++i) {
      frags[i / 2][i % 2] =
          load_transposed(chunk_.keys, first_token() + i % 2 * kFrag, i / 2 * kFrag);
    }
    sync_state_warpgroup();
#pragma unroll
    for (int i = 0; i < 2 * C::kKeyFrags; ++i) {
      visit(frags[i / 2][i % 2], i / 2 * kFrag, first_token() + i % 2 * kFrag);
    }
  }

  /// The zeros that pad a last chunk stay zeros, and their constant feature is zero too.
  __device__ void transpose_keys(int tokens) {
    float one = 1;
    if constexpr (C::kIsHalf) {
      one = vector_scale(chunk_.key_max() + warp_max(fabsf(centre_)));
      state_.rescale({one * one, one * one});
    }
    Pair shifts[2 * C::kKeyFrags];
#pragma unroll
    for (int i = 0; i < 2 * C::kKeyFrags; ++i) {
      const float shift = -centre_of(8 * i + row_of(0)) * one;
      shifts[i] = pack<T>(shift, shift);
    }
    Row* rows = scratch_.keys.rows;
    for_each_transposed([&](Fragment frag, int top, int token) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        frag.pairs[i] = multiply_add<T>(frag.pairs[i], pack<T>(one, one), shifts[top / 8 + i % 2]);
      }
      store(rows + top, token, frag);
    });
    const bool exists = own_token() < tokens;
    if (tokens < kChunk) {
      __syncwarp();
#pragma unroll 1
      for (int row = 0; row < C::kKeyDim && !exists; ++row) {
        rows[row][own_token()] = static_cast<T>(0.0F);
      }
    }
    rows[Keys::kLinearRow][own_token()] = static_cast<T>(one);
    rows[Keys::kConstantRow][own_token()] = static_cast<T>(exists ? one * one : 0);
  }

  /// a = 1 + scale q . m, of the thread's token.
  [[nodiscard]] __device__ float own_gain(float scale) const {
    float sum = 0;
#pragma unroll 1
    for (int channel = 0; channel < C::kKeyDim; channel += 8) {
      const uint4 eight = load_shared_128(chunk_.keys.address(own_token(), channel));
      sum += lane_dot(widen<T>({eight.x, eight.y, eight.z, eight.w}),
                      generate([&](int i) { return centre_of(channel + i); }));
    }
    return 1 + scale * sum;
  }

  __device__ static float largest(const float (&x)[kChunk]) {
    return warp_max(largest_of_four(x + 4 * lane_index()));
  }

  __device__ void transpose_queries(float scale, LastColumn<C>& last_column) {
    const TokenFactors& factors = chunk_.factors;
    const bool is_centred = __any_sync(kAllLanes, centre_ != 0) != 0;
    const float gain = is_centred ? own_gain(scale) : 1;
    float one = 1;
    float weight_scale = 1;
    float offset_scale = 1;
    if constexpr (C::kIsHalf) {
      float magnitude = chunk_.key_max();
      if (is_centred) {
        if (const float bound = warp_max(fabsf(gain)); lane_index() == 0) {
          scratch_.bounds[2][state_.warp] = bound;
        }
        sync_state_warpgroup();
        magnitude = fmaxf(magnitude, largest_of_four(scratch_.bounds[2]));
      }
      one = vector_scale(magnitude);
      weight_scale = pow2_scale<0>(fmaxf(largest(factors.weights), 0x1p-60F));
      offset_scale = pow2_scale<14>(fmaxf(largest(factors.offsets), 0x1p-24F));
      state_.rescale({one * one * weight_scale, one * one * weight_scale * offset_scale});
    }
    Row* rows = scratch_.keys.rows;
    for_each_transposed([&](const Fragment& frag, int top, int token) {
      const Accumulator x = widen<T>(frag) * one;
      store(rows + top, token, C::kIsHalf ? round_to<T>(x) : frag);
      store(scratch_.keys.weighted + top, token,
            round_to<T>(x * (ColumnValues::load(factors.weights + token) * weight_scale)));
    });
    const int token = own_token();
    rows[Keys::kLinearRow][token] = static_cast<T>(gain * one);
    rows[Keys::kConstantRow][token] =
        static_cast<T>(constant_feature(gain, one) * (factors.weights[token] * weight_scale));
    last_column.set(first_token(), lane_index(), factors.offsets[token] * offset_scale);
    fence_proxy_async(Arch{});
  }

  /// Keeps those that block `index` shares with the one before it.
  __device__ void load(Factors& factors, int index, int token) const {
    const int warp = state_.warp;
    const Row* right = scratch_.keys.rows;
    const Row* left = Backwards ? scratch_.keys.weighted : right;
    const auto load_rows = [&](const Row& of_lane) {
      return load_rows_of_lanes(shared_address(of_lane + lane_index() / kFrag * 8 + token));
    };
    const auto rotated = [](int frag, int shift) {
      return kFrag * frag + static_cast<int>((threadIdx.x + shift) % kFrag);
    };
    const FeatureBlock block = FeatureBlock::number(index);
    if (index != 3) {
      factors.x = load_rows(left[rotated(block.x, 0)]);
    }
    if (index != 2) {
      factors.y = load_rows(right[rotated(block.y, block.first_shift + warp)]);
    }
#pragma unroll
    for (int half = 0; half < 2 && block.is_diagonal() && warp == 0; ++half) {
      factors.constant[half] =
          *reinterpret_cast<const Pair*>(right[Keys::kConstantRow] + token + column_of(4 * half));
    }
    if (index + 1 == C::kFeatureBlocks) {
      const FeatureFrag tail = state_.tail_frag();
      factors.tail_x = index == 0 ? factors.x : load_rows(left[rotated(tail.block.x, 0)]);
      factors.tail_y =
          load_rows(right[tail.far ? Keys::kLinearRow : rotated(tail.block.y, kLinearShift)]);
    }
  }

  /// The rows of a fragment's even and odd registers are eight apart.
  __device__ static Fragment product(const Fragment& x, const Fragment& y, bool far) {
    Fragment features;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      features.pairs[i] = multiply<T>(x.pairs[i], y.pairs[far ? i ^ 1 : i]);
    }
    return features;
  }

  /// On Hopper each block's factors are loaded before the GEMMs of the one ahead of it.
  __device__ __forceinline__ void add_features(const LastColumn<C>& last_column) {
    Factors factors{};
    if constexpr (kIsSm90<Arch>) {
      load(factors, 0, 0);
    }
    fence_state();
#pragma unroll kUnroll
    for (int token = 0; token < kChunk; token += kFrag) {
#pragma unroll
      for (int i = 0; i < C::kFeatureBlocks; ++i) {
        const bool is_last = i + 1 == C::kFeatureBlocks;
        if constexpr (!kIsSm90<Arch>) {
          load(factors, i, token);
        }
        Fragment near[1] = {product(factors.x, factors.y, false)};
        Fragment far[1] = {product(factors.x, factors.y, true)};
        Fragment tail[1] = {product(factors.tail_x, factors.tail_y, false)};
        if (FeatureBlock::number(i).is_diagonal() && state_.warp == 0) {
          far[0].pairs[1] = factors.constant[0];
          far[0].pairs[3] = factors.constant[1];
        }
        if constexpr (kIsSm90<Arch>) {
          load(factors, is_last ? 0 : i + 1, is_last ? (token + kFrag) % kChunk : token);
        }
        gemm_ab(Arch{}, state_.blocks[i][0], near, chunk_.values, last_column, token);
        gemm_ab(Arch{}, state_.blocks[i][1], far, chunk_.values, last_column, token);
        // The waits free the previous A operands.
        if (is_last) {
          gemm_ab(Arch{}, state_.tail, tail, chunk_.values, last_column, token);
          gemm_wait<3>(Arch{});
        } else {
          gemm_wait<2>(Arch{});
        }
      }
    }
    gemm_wait<0>(Arch{});
    fence_state();
  }

  /// Keeps other accesses to the accumulators from among the GEMMs.
  __device__ void fence_state() {
    mark_finished(Arch{}, state_.tail);
#pragma unroll
    for (int i = 0; i < C::kFeatureBlocks; ++i) {
      mark_finished(Arch{}, state_.blocks[i][0], state_.blocks[i][1]);
    }
  }

  StateAccumulator<C>& state_;
  float centre_;
  const ChunkStage<C>& chunk_;
  StateScratch<C>& scratch_;
};

}  // namespace longwave::based
