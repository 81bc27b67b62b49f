// Comba token by token, in fp32 on CUDA cores. Decoding is bound by reading and writing the state,
// so the kernel is shaped as a copy: small blocks, many resident, each asking for all of its state
// before it waits for anything.
//
// Value columns are independent. A block keeps 32 of one head in registers, 32 keys a warp. With
// d = exp(g), a token needs only sums over the old state, and so a single barrier:
//
//     u = beta (v - d S^T p)      o = scale (d S^T q + (q . k) u)      S = d S + k u^T
//
// The factors of l2norm come out of the same round of sums, and are applied to its results.

#include <cstdint>
#include <type_traits>

#include "comba/dispatch.h"
#include "comba/gates.cuh"
#include "comba/kernels.h"
#include "comba/states.h"
#include "common/alignment.h"
#include "common/sequences.h"
#include "common/strided.h"
#include "device/channels.cuh"
#include "device/numeric.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kColumns = kWarpThreads;
constexpr int kMostWarps = kCombaMaxKeyDim / kWarpThreads;

/// One channel of one head, token after token.
template <class T>
struct Cursor {
  T* element;
  std::int64_t stride;

  __device__ T& next() {
    T& current = *element;
    element += stride;
    return current;
  }
};

template <class T, class Void>
__device__ auto follow(const Channels<Void>& tensor, const Span& span, int head, int channel) {
  auto* first = tensor.template at<T>({span.batch, span.first, head}, channel);
  return Cursor<std::remove_pointer_t<decltype(first)>>{first, tensor.token_stride()};
}

struct Params {
  Channels<const void> q, k, v, p;
  Channels<void> o;
  GateTensor beta, g;
  Sequences sequences;
  States initial, final;
  Indices state_indices;
  std::int64_t slots;
  int heads;
  int heads_per_key;
  int key_dim;
  int value_dim;
  int slices;  ///< blocks a head
  float scale;
  bool before_decay;
  bool l2norm;
  bool whole_quads;  ///< the states can be accessed 16 bytes at a time
};

/// A warp's 32 x 32 tile of a state. A lane has 4 adjacent columns of every 4th key, so that one
/// access of the warp covers 4 whole lines of 128 bytes. Vectors go in and out an element a lane.
class StateTile {
 public:
  /// The tile at (`key`, `column`), zero past the state's edges.
  __device__ StateTile(const Params& params, int key, int column)
      : key_(key + lane_index() / kLanesPerKey),
        column_(column + lane_index() % kLanesPerKey * kQuad),
        keys_left_(params.key_dim - key_),
        columns_left_(params.value_dim - column_),
        whole_quads_(params.whole_quads) {}

  __device__ void load(const StateMatrix& matrix) {
    visit(matrix, [](auto& own, const auto& stored) { own = stored; });
  }

  __device__ void store(const StateMatrix& matrix) {
    visit(matrix, [](const auto& own, auto& stored) { stored = own; });
  }

  /// S^T x, written to `columns`.
  __device__ void read(float x, float (&columns)[kColumns]) const {
    float sums[kQuad] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float weight = element_for(row, x);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        sums[i] += weight * rows_[row].x[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float sum = sum_over_lanes<kWarpThreads, kLanesPerKey>(sums[i]);
      if (lane_index() < kLanesPerKey) {
        columns[lane_index() * kQuad + i] = sum;
      }
    }
  }

  /// S = decay S + k u^T
  __device__ void update(float decay, float k, float u) {
    float own_u[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      own_u[i] = __shfl_sync(kAllLanes, u, lane_index() % kLanesPerKey * kQuad + i);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float weight = element_for(row, k);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        rows_[row].x[i] = decay * rows_[row].x[i] + weight * own_u[i];
      }
    }
  }

 private:
  static constexpr int kQuad = 4;
  static constexpr int kLanesPerKey = kColumns / kQuad;
  static constexpr int kKeyStep = kWarpThreads / kLanesPerKey;
  static constexpr int kRows = kWarpThreads / kKeyStep;

  struct alignas(16) Quad {
    float x[kQuad];
  };

  __device__ static float element_for(int row, float x) {
    return __shfl_sync(kAllLanes, x, row * kKeyStep + lane_index() / kLanesPerKey);
  }

  /// Calls `move(own, stored)` for all that the lane holds of a matrix, if there is one.
  template <class Move>
  __device__ void visit(const StateMatrix& matrix, Move move) {
    if (matrix.data == nullptr || columns_left_ <= 0) {
      return;
    }
    float* first = &matrix(key_, column_);
    __builtin_assume(__isGlobal(first));
    const std::int64_t step = kKeyStep * matrix.key_stride;
    if (whole_quads_) {
#pragma unroll
      for (int row = 0; row < kRows; ++row, first += step) {
        if (row * kKeyStep < keys_left_) {
          move(rows_[row], *reinterpret_cast<Quad*>(first));
        }
      }
      return;
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row, first += step) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (row * kKeyStep < keys_left_ && i < columns_left_) {
          move(rows_[row].x[i], first[i * matrix.column_stride]);
        }
      }
    }
  }

  int key_;
  int column_;
  int keys_left_;
  int columns_left_;
  bool whole_quads_;
  Quad rows_[kRows] = {};
};

/// A token's sums over keys, as one thread needs them.
struct Sums {
  float state_p, state_q;  ///< the thread's column of S^T p and S^T q
  float qk, qq, kk, pp;
};

/// One warp's share of those sums.
struct alignas(16) WarpSums {
  float state_p[kColumns], state_q[kColumns];
  float qk, qq, kk, pp;
};

/// Each thread brings its key's element of q, k and p. Has a barrier.
__device__ Sums sum_over_keys(const StateTile& state, float q, float k, float p,
                              WarpSums (&shares)[kMostWarps]) {
  WarpSums& share = shares[threadIdx.x / kWarpThreads];
  const float qk = sum_over_lanes(q * k);
  const float qq = sum_over_lanes(q * q);
  const float kk = sum_over_lanes(k * k);
  const float pp = sum_over_lanes(p * p);
  if (lane_index() == 0) {
    share.qk = qk;
    share.qq = qq;
    share.kk = kk;
    share.pp = pp;
  }
  state.read(p, share.state_p);
  state.read(q, share.state_q);
  __syncthreads();

  Sums sums{};
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / kWarpThreads; ++warp) {
    sums.state_p += shares[warp].state_p[lane_index()];
    sums.state_q += shares[warp].state_q[lane_index()];
    sums.qk += shares[warp].qk;
    sums.qq += shares[warp].qq;
    sums.kk += shares[warp].kk;
    sums.pp += shares[warp].pp;
  }
  return sums;
}

template <class T>
__global__ void __launch_bounds__(kCombaMaxKeyDim, 3)
    recurrent(const __grid_constant__ Params params) {
  // Tokens alternate between two sets, so a warp may write the next while others read the last.
  __shared__ WarpSums shares[2][kMostWarps];
  const int first_column = static_cast<int>(blockIdx.x % params.slices) * kColumns;
  const int head = static_cast<int>(blockIdx.x / params.slices % params.heads);
  const int sequence = static_cast<int>(blockIdx.x / params.slices / params.heads);
  const int key_head = head / params.heads_per_key;
  const int key = static_cast<int>(threadIdx.x);
  const int column = first_column + lane_index();
  const bool writes_output = key < kWarpThreads && column < params.value_dim;
  const Span span = params.sequences[sequence];

  const std::int64_t slot = params.state_indices.data ? params.state_indices[sequence] : sequence;
  if (slot < 0 || slot >= params.slots) {
    auto outputs = follow<T>(params.o, span, head, column);
#pragma unroll 1
    for (int t = 0; writes_output && t < span.length; ++t) {
      outputs.next() = T{};
    }
    return;
  }
  StateTile state(params, key - lane_index(), first_column);
  state.load(params.initial(static_cast<int>(slot), head));

  // Threads past an edge read the last channel, so that no branch separates the loads.
  auto queries = follow<T>(params.q, span, key_head, min(key, params.key_dim - 1));
  auto keys = follow<T>(params.k, span, key_head, min(key, params.key_dim - 1));
  auto read_keys = follow<T>(params.p, span, key_head, min(key, params.key_dim - 1));
  auto values = follow<T>(params.v, span, head, min(column, params.value_dim - 1));
  auto outputs = follow<T>(params.o, span, head, column);
  const auto masked = [&](T x) { return key < params.key_dim ? static_cast<float>(x) : 0; };

  for (int t = span.first; t < span.first + span.length; ++t) {
    const std::uint32_t beta = params.beta.load(span.batch, t, head);
    const std::uint32_t g = params.g.load(span.batch, t, head);
    const float q = masked(queries.next());
    const float k = masked(keys.next());
    const float p = masked(read_keys.next());
    const float v = values.next();

    const Sums sums = sum_over_keys(state, q, k, p, shares[t % 2]);
    const auto norm = [&](float square) {
      return params.l2norm ? rsqrtf(square + kL2NormEpsilon) : 1;
    };
    const float decay = expf(params.g.convert<T>(g));
    const float recalled = (params.before_decay ? 1 : decay) * norm(sums.pp) * sums.state_p;
    const float u = norm(sums.kk) * params.beta.convert<T>(beta) * (v - recalled);
    state.update(decay, k, u);
    if (writes_output) {
      const float o = params.scale * norm(sums.qq) * (decay * sums.state_q + sums.qk * u);
      outputs.next() = static_cast<T>(o);
    }
  }
  state.store(params.final(static_cast<int>(slot), head));
}

bool has_whole_quads(const std::optional<TensorView>& states) {
  return !states || (has_aligned_rows(*states) && states->shape[3] % 4 == 0);
}

}  // namespace

void launch_recurrent(const CombaArgs& args, const std::optional<TensorView>& state_indices,
                      GpuCall& call) {
  const Sequences sequences(args.v, args.cu_seqlens);
  if (sequences.count == 0) {
    return;
  }
  const Params params{
      .q = Channels(args.q),
      .k = Channels(args.k),
      .v = Channels(args.v),
      .p = Channels(args.p.value_or(args.k)),
      .o = Channels(args.o),
      .beta = GateTensor(args.beta),
      .g = GateTensor(args.g),
      .sequences = sequences,
      .initial = States::of(args.initial_state),
      .final = States::of(args.final_state),
      .state_indices = Indices(state_indices),
      .slots = state_indices ? args.final_state->shape[0] : sequences.count,
      .heads = static_cast<int>(args.v.shape[2]),
      .heads_per_key = static_cast<int>(args.v.shape[2] / args.k.shape[2]),
      .key_dim = static_cast<int>(args.k.shape[3]),
      .value_dim = static_cast<int>(args.v.shape[3]),
      .slices = static_cast<int>(ceil_div(args.v.shape[3], kColumns)),
      .scale = args.scale.value(),
      .before_decay = args.read == CombaRead::kBeforeDecay,
      .l2norm = args.l2norm,
      .whole_quads = has_whole_quads(args.initial_state) && has_whole_quads(args.final_state),
  };
  const LaunchShape shape{
      .grid = static_cast<unsigned>(sequences.count) * params.heads * params.slices,
      .threads = round_up(params.key_dim, kWarpThreads)};
  with_float_type(args.v.dtype, [&]<class T> { call.launch(recurrent<T>, shape, params); });
}

}  // namespace longwave::comba
