// Video attention on Hopper:  O = softmax(scale Q K^T + bias) V,  K and V read through a table.
//
// Blocks are persistent, and take their pieces from the plan (video/schedule.h).
//
// Roles      One thread loads: it walks the pieces and the frame table, and starts TMA.
//            Two or three warpgroups attend, 64 queries each. They know nothing of frames.
// Overlap    A warpgroup starts Q K^T of a tile together with P V of the one before, and does the
//            softmax while the latter runs. Warpgroups take turns at starting products, so that one
//            has the tensor cores while the others are at their softmax.
// Shared     The queries, and two to four stages of keys and of values, in at most 227 KB.
// Barriers   Three rings: queries, keys, values. The loader fills them; each attending warp drains.
//            A Task travels with the queries and a KeyTile with the keys.
#pragma once

#include <numbers>

#include "device/global.cuh"
#include "device/products.cuh"
#include "device/sm80/mma.cuh"
#include "device/sm90/pipeline.cuh"
#include "device/sm90/tma.cuh"
#include "device/sync.cuh"
#include "video/partial.cuh"
#include "video/plan.h"
#include "video/softmax.cuh"

namespace longwave::video::sm90 {

struct Params {
  CUtensorMap q, k_new, v_new, k_cache, v_cache;
  Plan plan;
  Strided table;
  Strided bias;  ///< may be null
  MutableStrided o;
  MutableStrided lse;  ///< may be null
  void* partials;
  int queries;
  int frame_tokens;
  int head_dim;
  bool keys_pooled;  ///< one pool serves all requests
  bool values_pooled;
  LogitScale scale;
};

template <class Element, int HeadDim, int Keys, int Warpgroups, bool QueriesInRegisters>
struct Traits {
  using T = Element;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeys = Keys;
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr bool kQueriesInRegisters = QueriesInRegisters;

  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kLaunchRegisters = kWarpgroups == 2 ? 168 : 128;
  static constexpr int kLoaderRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kAttendRegisters = kWarpgroups == 2 ? 232 : 160;

  using QueryTile = Tile<T, kWarpgroupRows, kHeadDim>;
  using KeyValueTile = Tile<T, kKeys, kHeadDim>;
  using Partial = video::Partial<kHeadDim / kBlock>;
  static constexpr int kStages = std::min<int>(
      4, (kSharedLimit - 1024 - kWarpgroups * sizeof(QueryTile)) / (2 * sizeof(KeyValueTile)));
};

/// A piece, with what the attending warps need to write it out.
struct Task {
  Piece piece;
  int request;
  int head;
  int first_query;
  bool bad;
};

template <class C>
struct Shared {
  typename C::QueryTile q[C::kWarpgroups];
  typename C::KeyValueTile k[C::kStages];
  typename C::KeyValueTile v[C::kStages];
  KeyTile key_tiles[C::kStages];
  Task tasks[2];  ///< a task is still in use when the next one's queries arrive
  Ring<1> queries;
  Ring<C::kStages> keys;
  Ring<C::kStages> values;
};

/// Starts the loads of key tile number `tile` of a request with `frames` cached frames.
template <class C>
__device__ void load_key_tile(const Params& params, Shared<C>& shared, int request, int head,
                              int frames, int tile, unsigned use) {
  const int frame = tile / params.plan.tiles_per_frame;
  const bool cached = frame < frames;
  TileOrigin at{.batch = request, .head = head};
  at.token = (tile - min(frame, frames) * params.plan.tiles_per_frame) * C::kKeys;
  KeyTile key_tile{.keys = (cached ? params.frame_tokens : params.queries) - at.token, .bias = 0};
  if (cached) {
    at.batch = *params.table.at<int>(request, frame);
    if (params.bias.data != nullptr) {
      key_tile.bias = *params.bias.at<float>(request, frame) * std::numbers::log2e_v<float>;
    }
  }
  const unsigned slot = shared.keys.slot(use);

  shared.keys.wait_free(use);
  shared.key_tiles[slot] = key_tile;
  shared.keys.filled(use).arrive_and_expect(sizeof(shared.k[0]));
  at.outer = cached && !params.keys_pooled ? request : 0;
  load_tile(shared.k[slot], cached ? params.k_cache : params.k_new, at, shared.keys.filled(use));

  shared.values.wait_free(use);
  shared.values.filled(use).arrive_and_expect(sizeof(shared.v[0]));
  at.outer = cached && !params.values_pooled ? request : 0;
  load_tile(shared.v[slot], cached ? params.v_cache : params.v_new, at, shared.values.filled(use));
}

template <class C>
__device__ void load(const Params& params, Shared<C>& shared) {
  const Plan& plan = params.plan;
  PieceWalk walk(plan.workload(), *plan.deal, plan.cuts, static_cast<int>(blockIdx.x));
  unsigned use = 0;
  for (unsigned round = 0;; ++round) {
    const Piece piece = walk.next();
    Barrier& queries_filled = shared.queries.filled(round);
    Task& task = shared.tasks[round % 2];
    shared.queries.wait_free(round);
    task.piece = piece;
    if (piece.tiles == 0) {
      queries_filled.arrive();
      return;
    }
    const Request request = plan.workload().request_of(piece.item);
    const int head = piece.item % plan.items_per_request / plan.query_tiles;
    const int first_query = piece.item % plan.query_tiles * C::kQueries;
    task = {piece, request.index, head, first_query, request.frames < 0};
    queries_filled.arrive_and_expect(sizeof(shared.q));
    for (int group = 0; group < C::kWarpgroups; ++group) {
      const int token = first_query + group * kWarpgroupRows;
      load_tile(shared.q[group], params.q, {.batch = request.index, .token = token, .head = head},
                queries_filled);
    }
#pragma unroll 1
    for (int i = 0; i < piece.tiles; ++i, ++use) {
      load_key_tile(params, shared, request.index, head, max(request.frames, 0), piece.tile(i),
                    use);
    }
  }
}

/// The right to start products, handed round the attending warpgroups.
template <class C>
class Turn {
 public:
  __device__ explicit Turn(int group)
      : mine_{1 + group, 2 * kWarpgroupThreads},
        next_{1 + (group + 1) % C::kWarpgroups, 2 * kWarpgroupThreads} {
    if (group == C::kWarpgroups - 1) {
      pass();
    }
  }
  __device__ void take() const { mine_.arrive_and_wait(); }
  __device__ void pass() const { next_.arrive(); }

 private:
  NamedBarrier mine_;
  NamedBarrier next_;
};

/// Divides by the sums, and writes the warp's rows of the output and of lse.
template <class C>
__device__ void write_rows(const Params& params, const Task& task, int warp,
                           Accumulator (&output)[C::kHeadDim / kBlock], const Softmax& softmax) {
  using T = typename C::T;
  const int first = task.first_query + warp * kBlock;
  RowValues inverse;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = row_sum(task.bad ? kNaN : softmax.sum.x[row]);
    inverse.x[row] = __fdividef(1, sum);
    const int query = first + row_of(2 * row);
    if (params.lse.data != nullptr && query < params.queries && column_of(0) == 0) {
      *params.lse.at<float>(task.request, task.head, query) =
          (softmax.reference.x[row] + __log2f(sum)) * std::numbers::ln2_v<float>;
    }
  }
  scale(output, inverse);
  store_rows(output, params.o.at<T>(task.request, first, task.head), params.o.strides[1],
             params.queries - first, params.head_dim);
}

template <class C>
__device__ void attend(const Params& params, Shared<C>& shared, int warp) {
  using T = typename C::T;
  const int group = warp / kWarpgroupWarps;
  const Turn<C> turn(group);
  unsigned use = 0;
  for (unsigned round = 0;; ++round, ++use) {
    shared.queries.wait_filled(round);
    const Task& task = shared.tasks[round % 2];
    const int tiles = __shfl_sync(kAllLanes, task.piece.tiles, 0);
    if (tiles == 0) {
      break;
    }
    Fragment q[C::kHeadDim / kBlock];
    if constexpr (C::kQueriesInRegisters) {
#pragma unroll
      for (int i = 0; i < C::kHeadDim / kBlock; ++i) {
        q[i] = load_block(shared.q[group], warp % kWarpgroupWarps * kBlock, kBlock * i);
      }
      fence_for_async_units();
      shared.queries.drained(round).arrive();
    }

    Accumulator output[C::kHeadDim / kBlock] = {};
    Accumulator scores[C::kKeys / kBlock];
    Fragment weights[C::kKeys / kBlock];
    Softmax softmax;
    RowValues correction{};
    KeyTile key_tile;
    const auto start_scores = [&](unsigned n) {
      const unsigned slot = shared.keys.slot(n);
      shared.keys.wait_filled(n);
      key_tile = shared.key_tiles[slot];
      turn.take();
      if constexpr (C::kQueriesInRegisters) {
        start_abt<Sums::kReplace>(scores, q, shared.k[slot]);
      } else {
        start_abt<Sums::kReplace>(scores, shared.q[group], shared.k[slot]);
      }
    };
    const auto start_output = [&](unsigned n) {
      shared.values.wait_filled(n);
      start_ab<Sums::kAdd>(output, weights, shared.v[shared.values.slot(n)]);
    };

    start_scores(use);
    turn.pass();
    wait_for_products<0>(scores);
    shared.keys.drained(use).arrive();
    softmax.weigh(scores, key_tile, params.scale, correction);
    round_to<T>(weights, scores);

#pragma unroll 1
    for (const unsigned last = use + tiles - 1; use != last; ++use) {
      start_scores(use + 1);
      start_output(use);
      turn.pass();
      wait_for_products<1>(scores);
      shared.keys.drained(use + 1).arrive();
      const bool raised = softmax.weigh(scores, key_tile, params.scale, correction);
      wait_for_products<0>(output);
      shared.values.drained(use).arrive();
      round_to<T>(weights, scores);
      if (raised) {
        scale(output, correction);
      }
    }

    if constexpr (!C::kQueriesInRegisters) {
      shared.queries.drained(round).arrive();
    }
    start_output(use);
    wait_for_products<0>(output);
    shared.values.drained(use).arrive();

    auto* partials = static_cast<typename C::Partial*>(params.partials);
    if (task.piece.first_block == task.piece.last_block ||
        merge_pieces<C::kWarps>(output, softmax, task.piece, partials + warp,
                                params.plan.counters + warp)) {
      write_rows<C>(params, task, warp, output, softmax);
    }
  }
  if (group == 0) {
    turn.take();  // so that no barrier is left half full
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    video_attention(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= kSharedLimit);
  auto& shared = shared_memory<Shared<C>>();
  if (threadIdx.x == 0) {
    shared.queries.init(1, C::kWarps * kWarpThreads);
    shared.keys.init(1, C::kWarps * kWarpThreads);
    shared.values.init(1, C::kWarps * kWarpThreads);
    fence_for_async_units();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    set_registers<C::kLoaderRegisters, C::kLaunchRegisters>();
    if (threadIdx.x == 0) {
      load(params, shared);
    }
  } else {
    set_registers<C::kAttendRegisters, C::kLaunchRegisters>();
    attend(params, shared, warp - kWarpgroupWarps);
  }
}

}  // namespace longwave::video::sm90
