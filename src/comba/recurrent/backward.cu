// Comba's backward pass token by token, in fp32 on CUDA cores: plain rather than fast. The
// equations are those of comba/cpu/backward.cpp.
//
// Value columns are independent, so a warp follows one column of the state and of its gradient, in
// registers. A block takes a key head of a sequence, and goes through the columns of all its value
// heads, 16 at a time. The gradients of q, k, p, beta and g are sums over columns: the warps leave
// their terms in 48 KB of shared memory, and between two barriers the block adds them to the
// results. No other block touches those, so the order of every sum is fixed.
//
// States are recomputed. A warp keeps 2 sqrt(T) of its columns in the workspace: a checkpoint for
// each interval of sqrt(T) tokens, and all of one interval.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "comba/dispatch.h"
#include "comba/kernels.h"
#include "comba/states.h"
#include "common/sequences.h"
#include "common/strided.h"
#include "common/views.h"
#include "device/numeric.cuh"
#include "device/tile.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kLaneKeys = kCombaMaxKeyDim / kWarpThreads;
/// Fewer blocks run where more would need a larger workspace.
constexpr std::int64_t kWorkspaceFloats = (64 << 20) / sizeof(float);

/// A result that is summed in place. It has 16 bits only where there is nothing to add.
struct Sum : MutableStrided {
  bool is_float;

  explicit Sum(const MutableTensorView& view)
      : MutableStrided(view), is_float(view.dtype == DType::kFloat32) {}

  __device__ void clear(int batch, int token, int head, int channel = 0) const {
    if (is_float) {
      at<float>(batch, token, head)[channel] = 0;
    } else {
      at<std::uint16_t>(batch, token, head)[channel] = 0;
    }
  }
};

struct Params {
  Strided q, k, v, p, beta, g, d_o;
  Sum d_q, d_k, d_p, d_beta, d_g;  ///< without p, d_p is d_k
  MutableStrided d_v;
  States initial, d_final, d_initial;
  Sequences sequences;
  float* workspace;
  int interval;
  int key_heads;
  int heads_per_key;
  int key_dim;
  int value_dim;
  float scale;
  bool has_p;
  bool before_decay;
  bool l2norm;
};

/// What one column adds to a token's gradients.
struct Terms {
  float q[kCombaMaxKeyDim], k[kCombaMaxKeyDim], p[kCombaMaxKeyDim];
  float beta, g;
};

/// A vector of K floats, spread over a warp, and zero past K.
struct Keys {
  float x[kLaneKeys] = {};

  __device__ static int key(int i) { return i * kWarpThreads + lane_index(); }

  __device__ static Keys load(const float* first, int key_dim, std::int64_t stride = 1) {
    Keys keys;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      keys.x[i] = key(i) < key_dim ? first[key(i) * stride] : 0;
    }
    return keys;
  }

  __device__ void store(float* first, int key_dim, std::int64_t stride = 1) const {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      if (key(i) < key_dim) {
        first[key(i) * stride] = x[i];
      }
    }
  }
};

__device__ Keys operator*(float factor, Keys a) {
#pragma unroll
  for (float& x : a.x) {
    x *= factor;
  }
  return a;
}

__device__ Keys operator+(Keys a, const Keys& b) {
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    a.x[i] += b.x[i];
  }
  return a;
}

__device__ float dot(const Keys& a, const Keys& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    sum += a.x[i] * b.x[i];
  }
  return sum_over_lanes(sum);
}

__device__ float l2norm_factor(const Keys& x) { return rsqrtf(dot(x, x) + kL2NormEpsilon); }

/// A warp's place. Past the last column it works on zeros, for the sake of the barriers.
struct Column {
  Span span;
  int sequence;
  int key_head;
  int head;
  int index;
  bool exists;
};

__device__ Keys load_keys(const Params& params, const Strided& tensor, const Column& column,
                          int t) {
  const Keys x =
      Keys::load(tensor.at<float>(column.span.batch, t, column.key_head), params.key_dim);
  return params.l2norm ? l2norm_factor(x) * x : x;
}

__device__ float load_value(const Strided& tensor, const Column& column, int t) {
  return column.exists ? tensor.at<float>(column.span.batch, t, column.head)[column.index] : 0;
}

__device__ Keys load_state(const Params& params, const States& states, const Column& column) {
  const StateMatrix matrix = states(column.sequence, column.head);
  return matrix.data != nullptr && column.exists
             ? Keys::load(&matrix(0, column.index), params.key_dim, matrix.key_stride)
             : Keys{};
}

/// What token `t` does to a column of the state.
struct Step {
  Keys k, p;
  float beta, decay, read_decay, residual;
  Keys next_state;

  __device__ Step(const Params& params, const Column& column, int t, const Keys& state)
      : k(load_keys(params, params.k, column, t)),
        p(load_keys(params, params.p, column, t)),
        beta(*params.beta.at<float>(column.span.batch, t, column.head)),
        decay(expf(*params.g.at<float>(column.span.batch, t, column.head))),
        read_decay(params.before_decay ? 1 : decay),
        residual(load_value(params.v, column, t) - read_decay * dot(state, p)),
        next_state(decay * state + beta * residual * k) {}
};

/// Keeps the state before every `step`th token of [first, end). A lane reads back only its own.
__device__ void recompute(const Params& params, const Column& column, Keys state, int first,
                          int end, int step, float* states) {
  for (int t = first; t < end; ++t) {
    if ((t - first) % step == 0) {
      state.store(states + (t - first) / step * params.key_dim, params.key_dim);
    }
    state = Step(params, column, t, state).next_state;
  }
}

/// Takes `d_state` from after token `t` to before it, where the state was `state`.
__device__ void step_back(const Params& params, const Column& column, int t, const Keys& state,
                          Keys& d_state, Terms& terms) {
  const Step step(params, column, t, state);
  const float d_o = params.scale * load_value(params.d_o, column, t);
  (d_o * step.next_state).store(terms.q, params.key_dim);

  d_state = d_state + d_o * load_keys(params, params.q, column, t);
  const float d_u = dot(d_state, step.k);
  const float d_v = step.beta * d_u;
  const Keys d_p = -step.read_decay * d_v * state;
  const float d_g = step.decay * dot(d_state, state) + (params.before_decay ? 0 : dot(step.p, d_p));
  (step.beta * step.residual * d_state).store(terms.k, params.key_dim);
  d_p.store(terms.p, params.key_dim);
  if (lane_index() == 0) {
    terms.beta = d_u * step.residual;
    terms.g = d_g;
    if (column.exists) {
      params.d_v.at<float>(column.span.batch, t, column.head)[column.index] = d_v;
    }
  }
  d_state = step.decay * d_state + -step.read_decay * d_v * step.p;
}

/// Adds the terms of the first `columns` warps to the gradients of token `t`, a key a thread.
__device__ void add_terms(const Params& params, const Column& column, int t, const Terms* terms,
                          int columns) {
  const int key = static_cast<int>(threadIdx.x);
  if (key >= params.key_dim) {
    return;
  }
  float q = 0, k = 0, p = 0, beta = 0, g = 0;
  for (int warp = 0; warp < columns; ++warp) {
    q += terms[warp].q[key];
    k += terms[warp].k[key];
    p += terms[warp].p[key];
    beta += terms[warp].beta;
    g += terms[warp].g;
  }
  const int batch = column.span.batch;
  params.d_q.at<float>(batch, t, column.key_head)[key] += q;
  params.d_k.at<float>(batch, t, column.key_head)[key] += k;
  params.d_p.at<float>(batch, t, column.key_head)[key] += p;
  if (key == 0) {
    *params.d_beta.at<float>(batch, t, column.head) += beta;
    *params.d_g.at<float>(batch, t, column.head) += g;
  }
}

/// The whole sequence for `columns` adjacent columns, a warp each.
__device__ void backward_columns(const Params& params, const Column& column, int columns) {
  auto& terms = shared_memory<Terms[kWarps]>();
  const int warp = warp_index();
  const std::int64_t floats = std::int64_t{params.interval} * params.key_dim;
  float* checkpoints = params.workspace + (blockIdx.x * kWarps + warp) * 2 * floats;
  float* states = checkpoints + floats;
  const auto kept = [&](const float* list, int index) {
    return Keys::load(list + index * params.key_dim, params.key_dim);
  };

  const int start = column.span.first;
  int end = start + column.span.length;
  recompute(params, column, load_state(params, params.initial, column), start, end, params.interval,
            checkpoints);
  Keys d_state = load_state(params, params.d_final, column);
  while (end > start) {
    const int checkpoint = (end - 1 - start) / params.interval;
    const int first = start + checkpoint * params.interval;
    recompute(params, column, kept(checkpoints, checkpoint), first, end, 1, states);
    for (int t = end - 1; t >= first; --t) {
      step_back(params, column, t, kept(states, t - first), d_state, terms[warp]);
      __syncthreads();
      add_terms(params, column, t, terms, columns);
      __syncthreads();
    }
    end = first;
  }
  const StateMatrix d_initial = params.d_initial(column.sequence, column.head);
  if (d_initial.data != nullptr && column.exists) {
    d_state.store(&d_initial(0, column.index), params.key_dim, d_initial.key_stride);
  }
}

/// A token a warp.
__device__ void clear_sums(const Params& params, const Span& span, int key_head) {
  for (int t = span.first + warp_index(); t < span.first + span.length; t += kWarps) {
    for (int key = lane_index(); key < params.key_dim; key += kWarpThreads) {
      params.d_q.clear(span.batch, t, key_head, key);
      params.d_k.clear(span.batch, t, key_head, key);
      params.d_p.clear(span.batch, t, key_head, key);
    }
    for (int member = lane_index(); member < params.heads_per_key; member += kWarpThreads) {
      params.d_beta.clear(span.batch, t, key_head * params.heads_per_key + member);
      params.d_g.clear(span.batch, t, key_head * params.heads_per_key + member);
    }
  }
}

/// Turns the gradients of y = n x, with n the factor of l2norm, into n (d_y - (y . d_y) y).
__device__ void through_l2norm(const Params& params, const Span& span, int key_head,
                               const Strided& inputs, const Sum& gradients) {
  for (int t = span.first + warp_index(); t < span.first + span.length; t += kWarps) {
    float* row = gradients.at<float>(span.batch, t, key_head);
    const Keys x = Keys::load(inputs.at<float>(span.batch, t, key_head), params.key_dim);
    const Keys d_y = Keys::load(row, params.key_dim);
    const float factor = l2norm_factor(x);
    const Keys y = factor * x;
    (factor * (d_y + -dot(y, d_y) * y)).store(row, params.key_dim);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    recurrent_backward(const __grid_constant__ Params params) {
  const std::int64_t tasks = std::int64_t{params.sequences.count} * params.key_heads;
  for (std::int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int sequence = static_cast<int>(task / params.key_heads);
    const int key_head = static_cast<int>(task % params.key_heads);
    const Span span = params.sequences[sequence];

    // The barriers around `add_terms` also keep it apart from what comes before and after.
    clear_sums(params, span, key_head);
    for (int member = 0; member < params.heads_per_key; ++member) {
      for (int first = 0; first < params.value_dim; first += kWarps) {
        const int index = first + warp_index();
        const Column column{.span = span,
                            .sequence = sequence,
                            .key_head = key_head,
                            .head = key_head * params.heads_per_key + member,
                            .index = index,
                            .exists = index < params.value_dim};
        backward_columns(params, column, min(kWarps, params.value_dim - first));
      }
    }
    if (params.l2norm) {
      through_l2norm(params, span, key_head, params.q, params.d_q);
      through_l2norm(params, span, key_head, params.k, params.d_k);
      if (params.has_p) {
        through_l2norm(params, span, key_head, params.p, params.d_p);
      }
    }
  }
}

}  // namespace

void launch_recurrent(const CombaBackwardArgs& args, GpuCall& call) {
  const Sequences sequences(args.v, args.cu_seqlens);
  const std::int64_t tasks = sequences.count * args.q.shape[2];
  if (tasks == 0) {
    return;
  }
  const int interval = static_cast<int>(std::sqrt(sequences.tokens)) + 1;
  const std::int64_t block_floats = args.q.shape[3] * 2 * interval * kWarps;
  const std::int64_t blocks =
      std::clamp<std::int64_t>(kWorkspaceFloats / block_floats, 1,
                               std::min<std::int64_t>(tasks, call.device().multiprocessors));
  const Params params{
      .q = Strided(args.q),
      .k = Strided(args.k),
      .v = Strided(args.v),
      .p = Strided(args.p.value_or(args.k)),
      .beta = Strided(args.beta),
      .g = Strided(args.g),
      .d_o = Strided(args.d_o),
      .d_q = Sum(args.d_q),
      .d_k = Sum(args.d_k),
      .d_p = Sum(args.d_p.value_or(args.d_k)),
      .d_beta = Sum(args.d_beta),
      .d_g = Sum(args.d_g),
      .d_v = MutableStrided(args.d_v),
      .initial = States::of(args.initial_state),
      .d_final = States::of(args.d_final_state),
      .d_initial = States::of(args.d_initial_state),
      .sequences = sequences,
      .workspace = call.allocate<float>(blocks * block_floats),
      .interval = interval,
      .key_heads = static_cast<int>(args.q.shape[2]),
      .heads_per_key = static_cast<int>(args.v.shape[2] / args.q.shape[2]),
      .key_dim = static_cast<int>(args.q.shape[3]),
      .value_dim = static_cast<int>(args.v.shape[3]),
      .scale = args.scale.value(),
      .has_p = args.p.has_value(),
      .before_decay = args.read == CombaRead::kBeforeDecay,
      .l2norm = args.l2norm && !is_empty(args.v),
  };
  call.launch(recurrent_backward,
              {.grid = static_cast<unsigned>(blocks),
               .threads = kThreads,
               .shared_bytes = kWarps * sizeof(Terms)},
              params);
}

}  // namespace longwave::comba
