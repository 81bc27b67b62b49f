// How the sm90 recurrences store their chunk states.
#pragma once

#include <cstdint>

#include "comba/chunk/chunk_states.cuh"
#include "common/arch.h"

namespace longwave::comba {

/// It keeps its strides in registers, and has no predicate for each key.
template <>
class ChunkStateWriter<Sm90> {
 public:
  __device__ ChunkStateWriter(const ChunkStates& all, const Segment& segment, int head, int column,
                              bool enabled)
      : first_(all.matrices +
               pinned(all.offset(all.first_number(segment), all.carry.place(0, head), column))),
        group_stride_(pinned(all.offset(all.groups.number_step(), 0, 0))),
        place_stride_(static_cast<int>(all.offset(0, 1, 0))),
        key_groups_(all.key_groups),
        halves_(enabled ? all.column_groups - column / 8 : 0),
        log_chunks_(all.carry.log_chunks),
        phase_(pinned((segment.span.first - all.groups.sequences[segment.sequence].first) %
                      all.groups.tokens / kChunk)),
        later_places_(pinned(later_places(all.carry, head))) {}

  template <int Frags>
  __device__ void store(const Fragment (&state)[Frags], unsigned chunk, int first_key) const {
    const unsigned group = (phase_ + chunk) >> log_chunks_;
    const unsigned index = phase_ + chunk - (group << log_chunks_);
    const int place = static_cast<std::uint8_t>(later_places_ >> 8 * index);
    const int halves = index == 0 || place > 0 ? halves_ : 0;
    ChunkStates::CoreMatrix* to = first_ + group * group_stride_ + place * place_stride_;
#pragma unroll
    for (int half = 0; half < 2; ++half, to += key_groups_) {
#pragma unroll
      for (int i = 0; i < 2 * Frags; ++i) {
        if (half < halves) {
          to[first_key / 8 + i].pairs[lane_index()] = state[i / 2].pairs[i % 2 * 2 + half];
        }
      }
    }
  }

 private:
  /// Keeps ptxas from computing a warp-uniform value anew for every chunk.
  template <class Integer>
  __device__ static Integer pinned(Integer x) {
    return __shfl_sync(kAllLanes, x, 0);
  }

  /// A byte for each chunk of a group: its place after that of the first, or zero if it has none.
  __device__ static std::uint32_t later_places(const StateCarry& carry, int head) {
    std::uint32_t places = 0;
#pragma unroll 1
    for (int chunk = 1; chunk < carry.chunks(); ++chunk) {
      places |= max(carry.place(chunk, head) - carry.place(0, head), 0) << 8 * chunk;
    }
    return places;
  }

  ChunkStates::CoreMatrix* first_;
  std::int64_t group_stride_;
  int place_stride_;
  int key_groups_;
  int halves_;
  int log_chunks_;
  unsigned phase_;  ///< of the segment's first chunk, in its group
  std::uint32_t later_places_;
};

}  // namespace longwave::comba
