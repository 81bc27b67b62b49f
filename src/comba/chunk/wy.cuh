// The WY transform of a chunk, in one warpgroup: from P K^T and Q K^T to T, A and the factors of
// the state (params.cuh). Warp r has the 16 rows from 16 r on.
#pragma once

#include "comba/chunk/inverse.cuh"
#include "comba/chunk/l2norm.cuh"
#include "comba/chunk/params.cuh"
#include "device/sync.cuh"

namespace longwave::comba {

template <class T>
struct WyTiles {
  Tile<T, kChunk, kChunk> t, a;
};

/// Private to a WY warpgroup.
struct WyScratch {
  DiagonalScratch diagonals[kWarpgroupWarps];
  float key_logs[kChunk];  ///< G_j plus the log of key j's norm
};

/// Once for each stage: the mainloop never writes the fragments of A above its diagonal.
template <class T>
__device__ void clear_upper_triangle(WyTiles<T>& wy, int row) {
  for (int j = row + 1; j < kChunkFrags; ++j) {
    store_fragment(wy.a, kFrag * row, kFrag * j, Fragment{});
  }
}

/// Reciprocal norms of a warp's rows.
struct Norms {
  RowValues q{1, 1};
  RowValues k{1, 1};
  RowValues p{1, 1};

  __device__ static Norms of_squares(const Norms& squares) {
    return {reciprocal_norms(squares.q), reciprocal_norms(squares.k), reciprocal_norms(squares.p)};
  }
};

/// With F_ij = 2^(log_query_i - key_log_j), which is E_ij times the scale and the norms of q and k,
/// A is Q K^T * F and the matrix to invert is I - diag(read) (P K^T * F).
struct RowFactors {
  RowValues log_query;
  RowValues read;
};

/// The gates of a warp's rows.
struct RowGates {
  RowValues log_decay;
  RowValues log_seen;
  RowValues beta;
  float total;

  __device__ RowGates(const Gates& gates, int first_token)
      : log_decay(RowValues::load(gates.log_decay + first_token)),
        log_seen(RowValues::load(gates.log_seen + first_token)),
        beta(RowValues::load(gates.beta + first_token)),
        total(gates.log_decay[kChunk - 1]) {}
};

/// A key's norm joins the exponent of its decay, and so costs nothing for each element. The
/// warpgroup must synchronise before it reads `scratch.key_logs`.
__device__ inline void store_key_logs(const RowValues& norms, const RowGates& gates,
                                      int first_token, WyScratch& scratch) {
  for (const int e : {0, 2}) {
    scratch.key_logs[first_token + row_of(e)] = gates.log_decay[e] - fast_log2(norms[e]);
  }
}

/// Also fills in the warp's part of `state`; the four lanes of a row write the same values.
template <class T, class Pass>
__device__ RowFactors make_factors(const RowGates& gates, const Norms& norms,
                                   const ChunkParams& params, int first_token,
                                   StateFactors& state) {
  RowFactors rows;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = first_token + row_of(2 * row);
    const float log_decay = gates.log_decay.x[row];
    const float log_seen = gates.log_seen.x[row];
    const float query = params.exponent_scale * norms.q.x[row];
    rows.log_query.x[row] = log_decay + fast_log2(query);
    const float beta = gates.beta.x[row];
    const float read = fast_exp2(log_seen) * norms.p.x[row];
    const float write = fast_exp2(gates.total - log_decay) * norms.k.x[row];
    rows.read.x[row] = (Pass::template kBetaOnColumns<T> ? -1 : -beta) * norms.p.x[row] *
                       fast_exp2(log_seen - rows.log_query.x[row]);
    state.read[token] = Pass::template beta_factors<T>(beta).read * read;
    if constexpr (!kIsFloat16<T>) {
      state.query[token] = fast_exp2(log_decay) * query * params.outer_scale;
    }
    state.write[token] = Pass::template beta_factors<T>(beta).write * write;
  }
  if (first_token == 0) {
    state.decay = fast_exp2(gates.total);
  }
  return rows;
}

/// Applies the outer scale to Q K^T. In fp16 each row is also scaled by a power of two, since A has
/// the size of q . k, which that type need not hold. Forwards, O is summed at the row's scale.
/// In reverse, dO takes the inverse, and then has the size of Z if A's rows have a size of 1.
template <class T, class Pass>
__device__ void scale_scores(Accumulator (&qk)[kChunkFrags], const RowGates& gates,
                             const ChunkParams& params, int first_token, StateFactors& state) {
  if constexpr (Pass::kQueries && kIsFloat16<T>) {
    const float whole_scale = params.exponent_scale * params.outer_scale;
    RowValues factors = lane_magnitudes(qk);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = first_token + row_of(2 * row);
      const float top = fmaxf(row_max(factors.x[row]) * fabsf(whole_scale), 0x1p-40F);
      const float factor = pow2_scale<(Pass::kReverse ? 0 : 8)>(top);
      state.a_row[token] = pow2_inverse(factor);
      state.query[token] =
          fast_exp2(gates.log_decay.x[row]) * whole_scale * (Pass::kReverse ? 1 : factor);
      factors.x[row] = factor * params.outer_scale;
    }
    scale(qk, factors);
  } else if (Pass::kQueries && params.outer_scale != 1) {
    scale(qk, params.outer_scale);
  }
}

/// Turns fragment row `row` of P K^T and Q K^T into that of T and A.
template <class Pass, class T>
__device__ void wy_transform(const Accumulator (&pk)[kChunkFrags],
                             const Accumulator (&qk)[kChunkFrags], const RowFactors& rows,
                             const float* key_logs, const Gates& gates, int row, WyTiles<T>& wy,
                             DiagonalScratch& scratch, const NamedBarrier& warpgroup) {
  const auto decay_of = [&](int j) {
    const auto earlier = ColumnValues::load(key_logs + kFrag * j);
    const Accumulator decay =
        generate([&](int e) { return fast_exp2(rows.log_query[e] - earlier[e]); });
    return Pass::template kBetaOnColumns<T> ? decay * ColumnValues::load(gates.beta + kFrag * j)
                                            : decay;
  };

  // Until the end, T's tile holds the operands of the inversion. The loop is the same for every
  // row: what it stores there from the diagonal on is never read.
#pragma unroll
  for (int j = 0; j < kChunkFrags - 1; ++j) {
    const Accumulator decay = decay_of(j);
    store_fragment(wy.t, kFrag * row, kFrag * j, round_to<Float16>(pk[j] * decay * rows.read));
    if constexpr (Pass::kQueries) {
      // A fragment on or right of the diagonal goes to the diagonal, which is replaced below.
      store_fragment(wy.a, kFrag * row, kFrag * min(j, row), round_to<T>(qk[j] * decay));
    }
  }
  const Accumulator decay = decay_of(row);
  if constexpr (Pass::kQueries) {
    const Accumulator a = choose(qk, row) * decay;
    store_fragment(
        wy.a, kFrag * row, kFrag * row,
        round_to<T>(generate([&](int e) { return column_of(e) <= row_of(e) ? a.x[e] : 0; })));
  }
  invert_diagonal(choose(pk, row) * decay * rows.read, scratch, wy.t, row);

  Accumulator inverse[kChunkFrags];
  warpgroup.arrive_and_wait();
  invert_row(inverse, row, wy.t);
  ColumnValues beta[kChunkFrags];
  load_columns(beta, gates.beta);
  warpgroup.arrive_and_wait();
#pragma unroll
  for (int j = 0; j < kChunkFrags; ++j) {
    for (float& x : beta[j].x) {
      x = Pass::template beta_factors<T>(x).inverse;
    }
    store_fragment(wy.t, kFrag * row, kFrag * j, round_to<T>(inverse[j] * beta[j]));
  }
}

}  // namespace longwave::comba
