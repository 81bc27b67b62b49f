// Everything that a portable block reads is a tile of 64 by 64, and it reads them in a fixed order.
// They pass through one ring, so shared memory does not grow with K.
#pragma once

#include <algorithm>
#include <array>

#include "comba/chunk/params.cuh"
#include "device/cp_async.cuh"

namespace longwave::comba::sm80 {

inline constexpr int kPanel = 64;  ///< keys, or value columns

template <class T>
using Square = Tile<T, kChunk, kPanel>;

struct Params : Walk {
  Strided q, k, p, v;
  MutableStrided o;
};

enum class Source : std::uint8_t { kQ, kK, kP, kValues, kT, kA };

/// The tiles of a chunk, in the order of their use.
struct Menu {
  struct Item {
    Source source;
    int panel;
  };
  std::array<Item, 15> items{};
  int size = 0;

  /// Each of `sources` for the first panel, then for the next.
  constexpr Menu& then(std::initializer_list<Source> sources, int panels = 1) {
    for (int panel = 0; panel < panels; ++panel) {
      for (const Source source : sources) {
        items[size++] = {source, panel};
      }
    }
    return *this;
  }
};

/// The thread's pieces of a tile's blocks on and below the diagonal, as offsets in bytes.
template <class Visit>
__device__ void for_lower_pieces(Visit visit) {
  const unsigned column_block = (threadIdx.x % 8 ^ threadIdx.x / 8 % 8) / 2;
#pragma unroll
  for (unsigned row_block = 0; row_block < kChunkFrags; ++row_block) {
    if (column_block <= row_block) {
      visit(16 * (row_block * kWarpgroupThreads + threadIdx.x));
    }
  }
}

template <class T, int Slots>
struct FeedShared {
  Square<T> tiles[Slots];
  StateFactors factors[4];  ///< of the steps in flight
  /// Of the block's first token in Q, K, P and the values. Registers are too few to keep them.
  const T* first_rows[4];
};

template <class T, int Slots, Menu TheMenu>
class Feed {
 public:
  __device__ Feed(const Params& params, const Work& work, FeedShared<T, Slots>& shared)
      : params_(params), work_(work), shared_(shared) {
    if (threadIdx.x == 0) {
      const Span& span = work.segment.span;
      const int key_head = work.head / params.heads_per_key;
      shared.first_rows[0] = params.q.at<T>(span.batch, span.first, key_head);
      shared.first_rows[1] = params.k.at<T>(span.batch, span.first, key_head);
      shared.first_rows[2] = params.p.at<T>(span.batch, span.first, key_head);
      shared.first_rows[3] =
          params.v.at<T>(span.batch, span.first, work.head) + max(work.first_column, 0);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Slots - kLastBatch; ++i) {
      start(i / TheMenu.size, i % TheMenu.size, i);
    }
  }

  /// The next tile, which lasts until the next call. `position` counts the calls within a step of
  /// the walk, and is a constant once loops are unrolled.
  __device__ __forceinline__ const Square<T>& next(unsigned step, int& position) {
    if (position % kBatch == 0) {
      cp_async_wait<Slots - 2 * kBatch>();
      __syncthreads();
#pragma unroll
      for (int freed = position == 0 ? kLastBatch : kBatch; freed > 0; --freed) {
        const int ahead = position + Slots - freed;
        start(step + ahead / TheMenu.size, ahead % TheMenu.size, (taken_ - freed) % Slots);
      }
    }
    ++position;
    return shared_.tiles[taken_++ % Slots];
  }

  /// From the step's first tile on.
  [[nodiscard]] __device__ const StateFactors& factors(unsigned step) const {
    return shared_.factors[step % 4];
  }

 private:
  __device__ __forceinline__ void start(unsigned step, int position, unsigned slot) {
    constexpr Menu kMenu = TheMenu;
    const auto [source, panel] = kMenu.items[position];
    const int thread = static_cast<int>(threadIdx.x);
    Square<T>& tile = shared_.tiles[slot];
    const auto load = [&](const Strided& from, int column, int columns) {
      const unsigned token = work_.chunk_at(step) * kChunk;
      const T* first_row = shared_.first_rows[static_cast<int>(source)];
      cp_async<kWarpgroupThreads>(tile, first_row + token * from.strides[1] + column,
                                  from.strides[1], work_.tokens(step).length, columns, thread);
    };
    if (step < work_.chunks()) {
      const Premixed& premixed = work_.premixed[work_.chunk_at(step)];
      if (source == Source::kT || source == Source::kA) {
        const auto* from =
            reinterpret_cast<const std::byte*>(premixed.mixers[source == Source::kA]);
        for_lower_pieces(
            [&](unsigned at) { cp_async_128(shared_address(&tile) + at, from + at, 16); });
      } else if (source == Source::kValues) {
        const int column = work_.first_column;
        load(params_.v, 0, column < 0 ? 0 : params_.timeline.value_dim - column);
      } else {
        load(source == Source::kQ   ? params_.q
             : source == Source::kK ? params_.k
                                    : params_.p,
             kPanel * panel, params_.timeline.key_dim - kPanel * panel);
      }
      if (kWithFactors && position == 0 && 16 * thread < sizeof(StateFactors)) {
        cp_async_128(shared_address(&shared_.factors[step % 4]) + 16 * thread,
                     reinterpret_cast<const uint4*>(&premixed.factors) + thread, 16);
      }
    }
    cp_async_commit();
  }

  /// The tiles that arrive at one meeting of the block; a step's last batch may have fewer.
  static constexpr int kBatch = Slots / 4;
  static constexpr int kLastBatch = (TheMenu.size - 1) % kBatch + 1;
  static constexpr bool kWithFactors =
      std::ranges::count(TheMenu.items, Source::kT, &Menu::Item::source) > 0;

  const Params& params_;
  const Work& work_;
  FeedShared<T, Slots>& shared_;
  unsigned taken_ = 0;
};

}  // namespace longwave::comba::sm80
