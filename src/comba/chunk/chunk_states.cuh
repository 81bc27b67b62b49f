// The state at the start of chunks, or its gradient, as the backward pass keeps it between its
// kernels.
#pragma once

#include <cstdint>

#include "comba/chunk/segments.h"
#include "comba/chunk/state_carry.h"
#include "common/groups.h"
#include "common/strided.h"
#include "device/cp_async.cuh"
#include "device/fragment.cuh"

namespace longwave::comba {

/// Transposed and rounded, in core matrices of 8 value columns by 8 keys. A warp holds one in
/// a single register, and so writes a whole line at a time.
struct ChunkStates {
  struct CoreMatrix {
    Pair pairs[kWarpThreads];
  };

  CoreMatrix* matrices;  ///< (groups, places, column_groups, key_groups)
  StateCarry carry;
  Groups groups;  ///< of chunks, as `carry` forms them
  int places;     ///< of a group. Where no state is carried, a head's place is its index.
  int column_groups;
  int key_groups;  ///< on Hopper, of the padded keys

  [[nodiscard]] constexpr std::int64_t offset(std::int64_t group, int place, int column) const {
    return ((group * places + place) * column_groups + column / 8) * key_groups;
  }

  [[nodiscard]] constexpr int first_number(const Segment& segment) const {
    return groups.number_of(segment.sequence, segment.span.first);
  }

  /// Starts to fill `tile` from (column, key) on; what does not exist is zero.
  template <class T, int Columns, int Keys>
  __device__ void load(Tile<T, Columns, Keys>& tile, int chunk, int head, int column, int key,
                       int thread) const {
    constexpr int kAcross = Keys / 8;
    constexpr int kDown = kWarpgroupThreads / Keys;
    const int across = thread / 8 % kAcross;
    const CoreMatrix* first = matrices + offset(chunk, head, column) + key / 8 + across;
#pragma unroll
    for (int i = 0; i < Columns / 8; i += kDown) {
      const int down = i + thread / Keys;
      cp_async_128(tile.address(8 * down + thread % 8, 8 * across),
                   first[down * key_groups].pairs + thread % 8 * 4,
                   column / 8 + down < column_groups && key / 8 + across < key_groups ? 16 : 0);
    }
  }
};

/// Writes a warp's 16 value columns of one head, through the chunks of a segment. One that is not
/// `enabled` writes nothing.
template <class Arch>
class ChunkStateWriter;

}  // namespace longwave::comba
