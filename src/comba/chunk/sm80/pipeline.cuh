// The cp.async pipeline of the mma.sync kernels. All that a block reads is tiles of 64 x 64, in a
// fixed order. They share one set of stages, so shared memory does not grow with K.
#pragma once

#include <algorithm>
#include <array>

#include "comba/chunk/params.cuh"
#include "device/cp_async.cuh"

namespace longwave::comba::sm80 {

inline constexpr int kPanel = 64;  ///< keys, or value columns

template <class T>
using PanelTile = Tile<T, kChunk, kPanel>;

struct Tensors {
  Strided q, k, p, v;
  MutableStrided o;
};

template <class PassParams>
struct Params : PassParams, Tensors {};

enum class Source : std::uint8_t { kQ, kK, kP, kValues, kT, kA };

/// The tiles of a chunk, in the order of their use.
struct LoadOrder {
  struct Item {
    Source source;
    int panel;
  };
  std::array<Item, 15> items{};
  int size = 0;

  /// Each of `sources` for the first panel, then for the next.
  constexpr LoadOrder& then(std::initializer_list<Source> sources, int panels = 1) {
    for (int panel = 0; panel < panels; ++panel) {
      for (const Source source : sources) {
        items[size++] = {source, panel};
      }
    }
    return *this;
  }
};

/// The thread's 16-byte vectors of a tile's fragments on and below the diagonal, as offsets in
/// bytes.
template <class Visit>
__device__ void for_lower_vectors(Visit visit) {
  const unsigned column_frag = (threadIdx.x % 8 ^ threadIdx.x / 8 % 8) / 2;
#pragma unroll
  for (unsigned row_frag = 0; row_frag < kChunkFrags; ++row_frag) {
    if (column_frag <= row_frag) {
      visit(16 * (row_frag * kWarpgroupThreads + threadIdx.x));
    }
  }
}

template <class T, int Stages>
struct PipelineStorage {
  PanelTile<T> tiles[Stages];
  StateFactors factors[4];  ///< of the steps in flight
  /// Of the block's first token in Q, K, P and the values. Registers are too few to keep them.
  const T* first_rows[4];
};

template <class T, int Stages, LoadOrder Order, class KernelParams>
class TilePipeline {
 public:
  __device__ TilePipeline(const KernelParams& params, const WorkItem& work,
                          PipelineStorage<T, Stages>& shared)
      : params_(params), work_(work), shared_(shared) {
    if (threadIdx.x == 0) {
      const Span& span = work.segment.span;
      const int key_head = work.head / params.heads_per_key;
      shared.first_rows[0] = params.q.template at<T>(span.batch, span.first, key_head);
      shared.first_rows[1] = params.k.template at<T>(span.batch, span.first, key_head);
      shared.first_rows[2] = params.p.template at<T>(span.batch, span.first, key_head);
      shared.first_rows[3] =
          params.v.template at<T>(span.batch, span.first, work.head) + max(work.first_column, 0);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Stages - kLastBatch; ++i) {
      start(i / Order.size, i % Order.size, i);
    }
  }

  /// The next tile, which lasts until the next call. `position` counts the calls within a step of
  /// the params, and is a constant once loops are unrolled.
  __device__ __forceinline__ const PanelTile<T>& next(unsigned step, int& position) {
    if (position % kBatch == 0) {
      cp_async_wait<Stages - 2 * kBatch>();
      __syncthreads();
#pragma unroll
      for (int freed = position == 0 ? kLastBatch : kBatch; freed > 0; --freed) {
        const int ahead = position + Stages - freed;
        start(step + ahead / Order.size, ahead % Order.size, (taken_ - freed) % Stages);
      }
    }
    ++position;
    return shared_.tiles[taken_++ % Stages];
  }

  /// From the step's first tile on.
  [[nodiscard]] __device__ const StateFactors& factors(unsigned step) const {
    return shared_.factors[step % 4];
  }

 private:
  __device__ __forceinline__ void start(unsigned step, int position, unsigned stage) {
    constexpr LoadOrder kOrder = Order;
    const auto [source, panel] = kOrder.items[position];
    const int thread = static_cast<int>(threadIdx.x);
    PanelTile<T>& tile = shared_.tiles[stage];
    const auto load = [&](const Strided& from, int column, int columns) {
      const unsigned token = work_.chunk_at(step) * kChunk;
      const T* first_row = shared_.first_rows[static_cast<int>(source)];
      cp_async<kWarpgroupThreads>(tile, first_row + token * from.strides[1] + column,
                                  from.strides[1], work_.tokens(step).length, columns, thread);
    };
    if (step < work_.chunks()) {
      const PreparedWy& prepared = work_.prepared[work_.chunk_at(step)];
      if (source == Source::kT || source == Source::kA) {
        const auto* from = reinterpret_cast<const std::byte*>(prepared.wy[source == Source::kA]);
        for_lower_vectors(
            [&](unsigned at) { cp_async_128(shared_address(&tile) + at, from + at, 16); });
      } else if (source == Source::kValues) {
        const int column = work_.first_column;
        load(params_.v, 0, column < 0 ? 0 : params_.states.value_dim - column);
      } else {
        load(source == Source::kQ   ? params_.q
             : source == Source::kK ? params_.k
                                    : params_.p,
             kPanel * panel, params_.states.key_dim - kPanel * panel);
      }
      if (kWithFactors && position == 0 && 16 * thread < sizeof(StateFactors)) {
        cp_async_128(shared_address(&shared_.factors[step % 4]) + 16 * thread,
                     reinterpret_cast<const uint4*>(&prepared.factors) + thread, 16);
      }
    }
    cp_async_commit();
  }

  /// The tiles that arrive at one barrier; a step's last batch may have fewer.
  static constexpr int kBatch = Stages / 4;
  static constexpr int kLastBatch = (Order.size - 1) % kBatch + 1;
  static constexpr bool kWithFactors =
      std::ranges::count(Order.items, Source::kT, &LoadOrder::Item::source) > 0;

  const KernelParams& params_;
  const WorkItem& work_;
  PipelineStorage<T, Stages>& shared_;
  unsigned taken_ = 0;
};

}  // namespace longwave::comba::sm80
