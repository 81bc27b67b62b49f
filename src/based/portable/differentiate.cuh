// The gradients of 32 rows x of a chunk, in one warp: forwards of queries, backwards of keys.
//
// With u a row's own extended value, and (y, z) the keys and extended values summed over,
//
//     dx = scale sum of (u . z) (1 + scale x . y) y
//
// One of u and z is (v, 1), and the other weight * (d_o, offset). Over earlier chunks this is the
// chain rule through x's features, whose gradients are the moments times u.
#pragma once

#include "based/portable/work.cuh"

namespace longwave::based {

template <class T, bool Backwards>
class Differentiate {
 public:
  /// Takes the rows from `first` on.
  __device__ Differentiate(const Params& params, const KeyTile<T>& rows,
                           const ValueTile<T>& own_values, const Summands<T>& chunk, int first)
      : params_(params), rows_(rows), own_values_(own_values), chunk_(chunk), first_(first) {
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      x_[i] = load_block(rows, first + kBlock * i, 0);
      load_u(u_[i], i);
      last_of_u_[i] = last_of_u(i);
    }
  }

  /// Adds all tokens before the chunk.
  __device__ void add_history(const RoundedMoments<T>& moments) {
    const float2 unit = kIsFloat16<T> ? moments.unit : float2{1, 1};
    // Registers suffice for one block of rows at a time, so this loop is a real one.
#pragma unroll 1
    for (int i = 0; i < kSpanBlocks; ++i) {
      const Fragment own = load_block(rows_, first_ + kBlock * i, 0);
      const Window x[2] = {Window::around(row_dimensions(own, 0)),
                           Window::around(row_dimensions(own, 1))};
      Window dx[2] = {};
      Fragment u[kSliceBlocks];
      load_u(u, i);
      const RowValues last = last_of_u(i) * (kIsFloat16<T> ? unit.y * unfit(unit.x) : 1);
#pragma unroll
      for (int block = 0; block < 2 * kShifts; ++block) {
        const auto totals = ColumnValues::load(moments.totals + kBlock * block);
        Accumulator d_features = generate([&](int e) { return last[e] * totals[e]; });
#pragma unroll
        for (int j = 0; j < kSliceBlocks; ++j) {
          mma<T>(d_features, u[j],
                 load_right_transposed(moments.values, kBlock * block, kBlock * j));
        }
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          chain(dx[row_half(e)], x[row_half(e)], block, e / 4, e % 2, d_features[e]);
        }
      }
      dx[0].gather();
      dx[1].gather();
      const Accumulator sum =
          generate([&](int e) { return dx_[0][e] + dx[row_half(e)].x[e / 4][e % 2] * unit.x; });
      dx_[0] = dx_[1];
      dx_[1] = sum;
    }
  }

  /// Adds the 32 tokens from `token` on; of the rows' own, each row takes those up to itself.
  template <bool OwnSpan>
  __device__ void add_span(int token) {
#pragma unroll
    for (int j = 0; j < kSpanBlocks; ++j) {
      const int first = token + kBlock * j;
      const RightFragment y = load_right(chunk_.keys, first, 0);
      const RightFragment y_transposed = load_right_transposed(chunk_.keys, first, 0);
      RightFragment z[kSliceBlocks];
#pragma unroll
      for (int n = 0; n < kSliceBlocks; ++n) {
        z[n] = load_right_transposed(chunk_.values, first, kBlock * n);
      }
      const auto offsets = ColumnValues::load(chunk_.factors.offsets + first);
      const auto linear = (Backwards ? ColumnValues::load(chunk_.factors.weights + first)
                                     : ColumnValues{1, 1, 1, 1}) *
                          params_.scale;
      const auto quadratic = linear * params_.scale;
#pragma unroll
      for (int i = OwnSpan ? j : 0; i < kSpanBlocks; ++i) {
        Accumulator dots{};
        mma<T>(dots, x_[i], y_transposed);
        Accumulator d_weights =
            generate([&](int e) { return Backwards ? offsets[e] : last_of_u_[i][e]; });
#pragma unroll
        for (int n = 0; n < kSliceBlocks; ++n) {
          mma<T>(d_weights, u_[i][n], z[n]);
        }
        // These have no bound, so they stay in fp32's range.
        const Accumulator d_dots = generate([&](int e) {
          const bool later = OwnSpan && i == j && column_of(e) > row_of(e);
          return later ? 0 : d_weights[e] * fmaf(dots[e], quadratic[e], linear[e]);
        });
        mma_tf32<T>(dx_[i], d_dots, y);
      }
    }
  }

  __device__ void store(const Work<T, Backwards>& work, int chunk) {
    const MutableStrided& result = params_.keys_out[Backwards];
#pragma unroll
    for (int i = 0; i < kSpanBlocks; ++i) {
      const int first = first_ + kBlock * i;
      const int rows = work.tokens_from(chunk) - first;
      const Accumulator dx[1] = {
          Backwards ? dx_[i] : dx_[i] * RowValues::load(chunk_.factors.weights + first)};
      if (params_.slices == 1) {
        const std::int64_t step = work.step(result.strides[1]);
        store_rows(dx, work.template rows<T>(result, chunk) + first * step, step, rows,
                   params_.key_dim);
        continue;
      }
      const std::int64_t token =
          std::int64_t{work.span.batch} * params_.groups.sequences.tokens + work.first_token(chunk);
      float* partials =
          params_.key_partials +
          ((Backwards * params_.slices + work.slice) * params_.token_heads() + work.head) *
              params_.partial_width();
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        if (row_of(e) < rows && column_of(e) < params_.key_dim) {
          float* row = partials + (token + work.step(first + row_of(e))) * params_.heads *
                                      params_.partial_width();
          *reinterpret_cast<float2*>(row + column_of(e)) = {dx[0][e], dx[0][e + 1]};
        }
      }
    }
  }

 private:
  /// The dimensions that a lane's features of one row involve: its own two and the next four, in
  /// each half.
  struct Window {
    float x[2][2 + kShifts - 1];

    __device__ static Window around(const Dimensions& own) {
      Window window;
#pragma unroll
      for (int lanes = 0; lanes < 3; ++lanes) {
        const Dimensions next = lanes == 0 ? own : own.from_lane(lane_index() % 4 + lanes, 4);
        const float2 halves[2] = {unpack<T>(next.low), unpack<T>(next.high)};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          window.x[half][2 * lanes] = halves[half].x;
          window.x[half][2 * lanes + 1] = halves[half].y;
        }
      }
      return window;
    }

    /// Adds to the lane's own dimensions what other lanes have summed for them.
    __device__ void gather() {
#pragma unroll
      for (int i = 2; i < 6; ++i) {
        const Dimensions mine{__float_as_uint(x[0][i]), __float_as_uint(x[1][i])};
        const Dimensions theirs = mine.from_lane((lane_index() % 4 + 8 - i / 2) % 8, 4);
        x[0][i % 2] += __uint_as_float(theirs.low);
        x[1][i % 2] += __uint_as_float(theirs.high);
      }
    }
  };

  __device__ void load_u(Fragment (&u)[kSliceBlocks], int i) const {
#pragma unroll
    for (int j = 0; j < kSliceBlocks; ++j) {
      u[j] = load_block(own_values_, first_ + kBlock * i, kBlock * j);
    }
  }

  [[nodiscard]] __device__ RowValues last_of_u(int i) const {
    return Backwards ? RowValues{1, 1}
                     : RowValues::load(chunk_.factors.offsets + first_ + kBlock * i);
  }

  /// The chain rule for the feature of `block` whose first factor is x[half][i].
  __device__ static void chain(Window& dx, const Window& x, int block, int half, int i,
                               float gradient) {
    const int shift = block / 2;
    const bool far = block % 2 == 1;
    if (far && shift == kShifts - 1) {
      dx.x[half][i] += gradient;
    } else if (!far || shift > 0 || half == 0) {
      const int other = far ? 1 - half : half;
      dx.x[half][i] += gradient * x.x[other][i + shift];
      dx.x[other][i + shift] += gradient * x.x[half][i];
    }
  }

  const Params& params_;
  const KeyTile<T>& rows_;
  const ValueTile<T>& own_values_;
  const Summands<T>& chunk_;
  int first_;
  Fragment x_[kSpanBlocks];
  Fragment u_[kSpanBlocks][kSliceBlocks];
  RowValues last_of_u_[kSpanBlocks];
  Accumulator dx_[kSpanBlocks] = {};
};

}  // namespace longwave::based
