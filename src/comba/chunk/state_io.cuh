// The way of a state into a warp's registers and out again. Their rows are 16 value columns.
#pragma once

#include "comba/chunk/params.cuh"

namespace longwave::comba {

/// Calls `visit(in registers, in matrix)` for those elements of the warp's state that exist.
template <int Blocks, class Visit>
__device__ void for_each_element(Accumulator (&state)[Blocks], const Timeline& timeline,
                                 int first_column, const StateMatrix& matrix, Visit visit) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int column = first_column + row_of(e);
    const int keys = column < timeline.value_dim ? timeline.key_dim - column_of(e) : 0;
    float* element = &matrix(column_of(e), column);
#pragma unroll
    for (int i = 0; i < Blocks; ++i, element += kFrag * matrix.key_stride) {
      if (kFrag * i < keys) {
        visit(state[i].x[e], *element);
      }
    }
  }
}

/// `state` is zero before.
template <Pass ThePass, int Blocks>
__device__ void load_state(Accumulator (&state)[Blocks], const Walk& walk, const Work& work,
                           int first_column) {
  if (first_column < 0) {
#pragma unroll
    for (int i = 0; i < Blocks; ++i) {
      state[i] = identity() * (kFrag * i == first_column + kFrag * Blocks ? 1.0F : 0.0F);
    }
  } else if (const StateMatrix start = walk.timeline.start_of(work.segment, work.head);
             start.data != nullptr && (ThePass != Pass::kSummarise || work.segment.from_cut < 0)) {
    for_each_element(state, walk.timeline, first_column, start,
                     [](float& x, float stored) { x = stored; });
  }
}

template <Pass ThePass, int Blocks>
__device__ void store_state(Accumulator (&state)[Blocks], const Walk& walk, const Work& work,
                            int first_column) {
  const StateMatrix end = ThePass == Pass::kSummarise ? walk.timeline.at_cuts(work.cut, work.head)
                          : work.segment.ends_sequence
                              ? walk.final(work.segment.sequence, work.head)
                              : StateMatrix{};
  if (end.data != nullptr) {
    for_each_element(state, walk.timeline, first_column, end,
                     [](float x, float& stored) { stored = x; });
  }
}

}  // namespace longwave::comba
