// Loads and stores a warp's part of S^T: 16 value columns, by all keys.
#pragma once

#include "comba/chunk/params.cuh"

namespace longwave::comba {

/// Calls `visit(in registers, in matrix)` for those elements of the warp's state that exist.
template <int Frags, class Visit>
__device__ void for_each_element(Accumulator (&state)[Frags], const SegmentStates& states,
                                 int first_column, const StateMatrix& matrix, Visit visit) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int column = first_column + row_of(e);
    const int keys = column < states.value_dim ? states.key_dim - column_of(e) : 0;
    float* element = &matrix(column_of(e), column);
#pragma unroll
    for (int i = 0; i < Frags; ++i, element += kFrag * matrix.key_stride) {
      if (kFrag * i < keys) {
        visit(state[i].x[e], *element);
      }
    }
  }
}

/// `state` is zero before.
template <class Pass, int Frags>
__device__ void load_state(Accumulator (&state)[Frags], const ChunkParams& params,
                           const WorkItem& work, int first_column) {
  if (first_column < 0) {
#pragma unroll
    for (int i = 0; i < Frags; ++i) {
      state[i] = identity() * (kFrag * i == first_column + kFrag * Frags ? 1.0F : 0.0F);
    }
  } else if (const StateMatrix start = params.states.start_of(work.segment, work.head);
             start.data != nullptr && (!Pass::kSummary || work.segment.from_split < 0)) {
    for_each_element(state, params.states, first_column, start,
                     [](float& x, float stored) { x = stored; });
  }
}

template <class Pass, int Frags>
__device__ void store_state(Accumulator (&state)[Frags], const ChunkParams& params,
                            const WorkItem& work, int first_column) {
  const StateMatrix end = Pass::kSummary ? params.states.at_splits(work.split, work.head)
                          : work.segment.ends_sequence
                              ? params.final(work.segment.sequence, work.head)
                              : StateMatrix{};
  if (end.data != nullptr) {
    for_each_element(state, params.states, first_column, end,
                     [](float x, float& stored) { stored = x; });
  }
}

}  // namespace longwave::comba
