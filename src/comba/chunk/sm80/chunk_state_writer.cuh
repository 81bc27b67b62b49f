// How the sm80 recurrences store their chunk states.
#pragma once

#include "comba/chunk/chunk_states.cuh"
#include "common/arch.h"

namespace longwave::comba {

/// It keeps its strides in the kernel's parameters, and stores every chunk's state.
template <>
class ChunkStateWriter<Sm80> {
 public:
  __device__ ChunkStateWriter(const ChunkStates& all, const Segment& segment, int head, int column,
                              bool enabled)
      : all_(all),
        first_(all.matrices + all.offset(all.first_number(segment), head, column)),
        halves_(enabled ? all.column_groups - column / 8 : 0) {}

  template <int Frags>
  __device__ void store(const Fragment (&state)[Frags], unsigned chunk, int first_key) const {
    ChunkStates::CoreMatrix* to = first_ + all_.offset(chunk * all_.groups.number_step(), 0, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half, to += all_.key_groups) {
      const int groups = half < halves_ ? all_.key_groups : 0;
#pragma unroll
      for (int i = 0; i < 2 * Frags; ++i) {
        if (first_key / 8 + i < groups) {
          to[first_key / 8 + i].pairs[lane_index()] = state[i / 2].pairs[i % 2 * 2 + half];
        }
      }
    }
  }

 private:
  const ChunkStates& all_;
  ChunkStates::CoreMatrix* first_;
  int halves_;
};

}  // namespace longwave::comba
