// A walk takes a state through the chunks of a sequence. This is what both back ends know of it.
//
// With G the running sum of g in a chunk of 64 tokens, d_i = exp(G_i), w_j = exp(G_last - G_j),
// E_ij = exp(G_i - G_j) and B = diag(beta):
//
//     M  = strictly_lower(P K^T * E)          A = scale lower(Q K^T * E)
//     U  = (I + B M)^-1 B (V - diag(d) P S)   = B Y
//     O  = scale diag(d) Q S + A U
//     S' = d_last S + K^T diag(w) U
//
// and in reverse, with Z the gradient of U:
//
//     Z  = (I + B M)^-T (A^T dO + diag(w) K dS')
//     dS = d_last dS' + Q^T diag(scale d) dO - P^T diag(d) B Z
//
// With `before_decay`, the terms in P use G_(i-1) in the place of G_i. Mixing makes A and the
// inverse, T, which do not need the state. The rest is computed transposed, with the state in
// registers, so that every product, rounded, is the next one's left operand.
#pragma once

#include <cstdint>

#include "comba/chunk/chunk_states.cuh"
#include "comba/chunk/gates.cuh"
#include "comba/states.h"

namespace longwave::comba {

inline constexpr int kChunkFrags = kChunk / kFrag;

enum class Pass : std::uint8_t {
  kSummarise,  ///< the transition and the state of the segment before each split
  kOutput,     ///< from V to O, with T = (I + B M)^-1 B
  kReplay,     ///< from V to Y and snapshots of S, with T = (I + M B)^-1
  kReverse,    ///< from dO to C Z and snapshots of dS', with T = (I + B M)^-1 C; see `split_beta`
};

constexpr bool has_queries(Pass pass) { return pass == Pass::kOutput || pass == Pass::kReverse; }
constexpr bool has_results(Pass pass) { return pass != Pass::kSummarise; }
constexpr bool takes_snapshots(Pass pass) {
  return pass == Pass::kReplay || pass == Pass::kReverse;
}

/// beta = applied * deferred. The reverse pass leaves applied * Z in d_v, which is then mostly
/// final; but where beta is so small that Z would be lost, it is applied at the very end.
struct BetaSplit {
  float applied;
  float deferred;
};

template <class T>
__device__ inline BetaSplit split_beta(float beta) {
  const bool is_small = fabsf(beta) < (kIsFloat16<T> ? 0x1p-4F : 0x1p-40F);
  return {is_small ? 1 : beta, is_small ? beta : 1};
}

/// Each token's factors in the products with the state; they include the l2 norms.
struct alignas(16) StateFactors {
  float read[kChunk];   ///< of P S
  float query[kChunk];  ///< of Q S
  float write[kChunk];  ///< of U, on its way into the state
  float decay;          ///< of the state over the chunk
};

/// What the mixing of one chunk and head leaves in the workspace, as it stood in shared memory.
struct alignas(128) PreparedWy {
  std::uint16_t wy[2][kChunk][kChunk];
  StateFactors factors;
};

struct ChunkParams {
  GateTensor g, beta;
  SegmentStates states;
  States final;
  PreparedWy* prepared;  ///< by head and Segments::first_chunk
  ChunkStates snapshots;
  int heads_per_key;
  int slices;  ///< blocks that share a segment and head
  /// scale = exponent_scale * outer_scale. The first can join an exponent; the second is mostly 1.
  float exponent_scale;
  float outer_scale;
  bool has_p;
  bool before_decay;
  bool l2norm;

  template <Pass ThePass>
  [[nodiscard]] int segment_heads() const {
    if constexpr (ThePass == Pass::kSummarise) {
      return states.segments.splits() * states.heads;
    } else {
      return states.segments.count() * states.heads;
    }
  }
  [[nodiscard]] int columns(Pass pass) const {
    return states.value_dim + (pass == Pass::kSummarise ? states.transition_columns : 0);
  }
};

/// What one block computes.
struct WorkItem {
  Segment segment;
  int split;  ///< that ends the segment, in a summary
  int head;   ///< of the values
  /// Negative columns are those of the transition, and have values of zero.
  int first_column;
  bool reversed;
  PreparedWy* prepared;  ///< of the first chunk

  [[nodiscard]] __device__ unsigned chunks() const { return ceil_div(segment.span.length, kChunk); }

  [[nodiscard]] __device__ unsigned chunk_at(unsigned step) const {
    return reversed ? chunks() - 1 - step : step;
  }

  [[nodiscard]] __device__ Span tokens(unsigned step) const {
    const int offset = static_cast<int>(chunk_at(step)) * kChunk;
    const Span& all = segment.span;
    return {all.batch, all.first + offset, min(all.length - offset, kChunk)};
  }

  /// A split that does not count has no work, and a first segment needs no transition.
  [[nodiscard]] __device__ bool is_empty(int columns) const {
    return segment.sequence < 0 ||
           (segment.from_split < 0 && first_column < 0 && first_column <= -columns);
  }
};

/// A block takes `Columns` value columns. With none it only prepares, and as chunks then do not
/// depend on each other, the blocks of a head share out its tokens.
template <Pass ThePass, int Columns>
__device__ WorkItem find_work_item(const ChunkParams& params) {
  const SegmentStates& states = params.states;
  const Segments& segments = states.segments;
  const int block = static_cast<int>(blockIdx.x);
  const int slice = block % params.slices;
  const int index = block / params.slices / states.heads;
  constexpr bool kSummary = ThePass == Pass::kSummarise;
  WorkItem work{.segment = kSummary ? segments.before(index) : segments[index],
                .split = index,
                .head = block / params.slices % states.heads,
                .first_column = slice * Columns - (kSummary ? states.transition_columns : 0),
                .reversed = ThePass == Pass::kReverse && Columns > 0};
  work.prepared =
      params.prepared + work.head * segments.most_chunks() + segments.first_chunk(work.segment);
  Span& span = work.segment.span;
  if constexpr (Columns == 0) {
    const int share = ceil_div(static_cast<int>(work.chunks()), params.slices) * kChunk;
    const int skipped = min(slice * share, span.length);
    work.prepared += skipped / kChunk;
    span = {span.batch, span.first + skipped, min(share, span.length - skipped)};
  }
  // So that the compiler knows these to be equal in all lanes.
  for (int* x : {&span.batch, &span.first, &span.length, &work.head, &work.first_column}) {
    *x = __shfl_sync(kAllLanes, *x, 0);
  }
  return work;
}

}  // namespace longwave::comba
