// Comba token by token, in fp32 on CUDA cores. Decoding is bound by reading and writing the state,
// so the kernel is shaped as a copy: many resident warps, each of which asks for all of its state
// before it waits for anything.
//
// With d = exp(g), a token needs only sums over the old state, and so one round of shuffles:
//
//     u = beta (v - d S^T p)      o = scale (d S^T q + (q . k) u)      S = d S + k u^T
//
// The factors of l2norm come out of the same round, and are applied to its results.
//
// Roles      Value columns are independent. A warp keeps a few columns of one head in registers,
//            with all their keys (lane_tile.cuh). The grid is (columns, heads, sequences).
// Shared     None, but for states whose columns are dense: 16 KB, to transpose them.
// Barriers   Only around that transposition.
#pragma once

#include <cstdint>

#include "comba/checkpoints.h"
#include "comba/dispatch.h"
#include "comba/gates.cuh"
#include "comba/recurrent/lane_tile.cuh"
#include "device/sync.cuh"

namespace longwave::comba {

struct RecurrentParams {
  Channels<const void> q, k, v, p;
  Channels<void> o;
  FloatTensor beta, g;
  GateActivation activation;
  Sequences sequences;
  Slots slots;
  States initial, final;
  Strided write_indices;  ///< may be null
  Checkpoints checkpoints;
  int first_sequence;  ///< of the grid; number `sequences.count` is the tail past `cu_seqlens`
  int max_tokens;      ///< longer sequences are left alone
  int heads_per_key;
  int key_dim;
  int value_dim;
  float scale;
  DType dtype;
  bool wide_write_indices;
  bool before_decay;
  bool l2norm;
  bool in_place;
};

/// A lane's part of one token, as loaded.
template <class Layout>
struct LoadedToken {
  static constexpr bool kVectors = Layout::kAccess != Access::kScalars;

  LaneVector<Layout, Layout::kKeys, Layout::kRun> q, k, p;
  LaneVector<Layout, Layout::kColumns, Layout::kColumns> v;
  std::uint32_t beta, g;

  __device__ void load(const RecurrentParams& params, const TokenIndex& at, int key_head,
                       int first_column) {
    const TokenIndex of_keys{at.batch, at.token, key_head};
    const auto key = [](int i) { return Layout::key(i); };
    q.load(params.q, of_keys, params.dtype, params.key_dim, key);
    k.load(params.k, of_keys, params.dtype, params.key_dim, key);
    p.load(params.p, of_keys, params.dtype, params.key_dim, key);
    v.load(params.v, at, params.dtype, params.value_dim, [&](int c) { return first_column + c; });
    beta = params.beta.load_element(Layout::offset(params.beta.values, at));
    g = params.g.load_element(Layout::offset(params.g.values, at));
  }
};

template <class Layout>
struct Token {
  float q[Layout::kKeys], k[Layout::kKeys], p[Layout::kKeys], v[Layout::kColumns];
  float beta, decay;

  __device__ Token(const RecurrentParams& params, const LoadedToken<Layout>& loaded,
                   const GateActivation::Head& head) {
    const auto convert = [&]<class T> {
      loaded.q.template convert<T>(q);
      loaded.k.template convert<T>(k);
      loaded.p.template convert<T>(p);
      loaded.v.template convert<T>(v);
    };
    const bool is_half = params.dtype == DType::kFloat16;
    if (!LoadedToken<Layout>::kVectors && params.dtype == DType::kFloat32) {
      convert.template operator()<float>();
    } else if (is_half) {
      convert.template operator()<Float16>();
    } else {
      convert.template operator()<BFloat16>();
    }
    const HeadActivation activation = params.activation.convert(head, is_half);
    beta = activation.step(params.beta.convert(loaded.beta, is_half));
    decay = fast_exp(activation.log_gate(params.g.convert(loaded.g, is_half)));
  }
};

/// Over all keys.
template <class Layout>
__device__ float dot(const float (&a)[Layout::kKeys], const float (&b)[Layout::kKeys]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Layout::kKeys; ++i) {
    sum = fmaf(a[i], b[i], sum);
  }
  return sum_over_lanes<Layout::kKeyLanes>(sum);
}

/// Advances the state. Of the lanes that share some columns, number c returns column c's output.
template <class Layout>
__device__ float advance(const RecurrentParams& params, const Token<Layout>& token,
                         LaneTile<Layout>& state) {
  const auto norm = [&](const auto& x) {
    const float factor = fast_rsqrt(dot<Layout>(x, x) + kL2NormEpsilon);
    return params.l2norm ? factor : 1;
  };
  const float read = (params.before_decay ? 1 : token.decay) * norm(token.p);
  const float write = token.beta * norm(token.k);
  const float query = params.scale * norm(token.q);
  const float qk = dot<Layout>(token.q, token.k);
  float o = 0;
#pragma unroll
  for (int c = 0; c < Layout::kColumns; ++c) {
    float (&column)[Layout::kKeys] = state.x[c];
    const float u = write * fmaf(-read, dot<Layout>(column, token.p), token.v[c]);
    const float result = fmaf(token.decay, dot<Layout>(column, token.q), qk * u);
    o = lane_index() % Layout::kKeyLanes == c ? result : o;
#pragma unroll
    for (int i = 0; i < Layout::kKeys; ++i) {
      column[i] = fmaf(token.decay, column[i], token.k[i] * u);
    }
  }
  return query * o;
}

template <class Layout>
__device__ void store_output(const RecurrentParams& params, const TokenIndex& at, int first_column,
                             float o) {
  const int c = lane_index() % Layout::kKeyLanes;
  if (c >= Layout::kColumns || first_column + c >= params.value_dim) {
    return;
  }
  const std::int64_t offset =
      Layout::offset(params.o.rows, at) + (first_column + c) * params.o.stride;
  if (Layout::kAccess == Access::kScalars && params.dtype == DType::kFloat32) {
    static_cast<float*>(params.o.rows.data)[offset] = o;
  } else {
    static_cast<std::uint16_t*>(params.o.rows.data)[offset] =
        pack(o, 0, params.dtype == DType::kFloat16);
  }
}

/// A small batch waits for instructions as much as for memory, so the mainloop has each load and
/// store only once. It takes one turn for an empty sequence, which hands its state on.
///
/// `OneToken` is for plain decoding: a batch of single tokens that advance their own slots. It has
/// no loop, half the instructions and fewer registers.
template <class Layout, bool OneToken>
__device__ void run_sequence(const RecurrentParams& params, int sequence, int head) {
  const bool is_tail = !OneToken && sequence == params.sequences.count;
  const Span span = OneToken  ? Span{sequence, 0, 1}
                    : is_tail ? params.sequences.tail()
                              : params.sequences[sequence];
  if (!OneToken && (span.length > params.max_tokens || (span.length == 0 && params.in_place))) {
    return;
  }
  const int slot = is_tail ? -1 : params.slots[sequence];
  const bool reads_slot = OneToken || (!is_tail && params.slots.is_read(sequence));
  const GateActivation::Head head_gates = params.activation.load(head);
  const int key_head = head / params.heads_per_key;
  const int first_column = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x) /
                           Layout::kKeyLanes * Layout::kColumns;
  LaneTile<Layout> state{first_column, params.key_dim, params.value_dim};
  constexpr bool kCheckpoints = Layout::kAccess == Access::kScalars;
  int checkpoint = kCheckpoints ? params.checkpoints.first_after(span.first) : 0;

  int t = 0;
#pragma unroll 1
  do {
    const TokenIndex at{span.batch, span.first + t, head};
    LoadedToken<Layout> loaded;
    std::int64_t target = t + 1 >= span.length ? slot : -1;
    if (span.length > 0) {
      loaded.load(params, at, key_head, first_column);
      if (const Strided& indices = params.write_indices; !OneToken && indices.data != nullptr) {
        target = params.wide_write_indices ? *indices.at<std::int64_t>(at.batch, at.token)
                                           : *indices.at<std::int32_t>(at.batch, at.token);
      }
    }
    if (t == 0) {
      state.load(params.initial(reads_slot ? slot : -1, head),
                 params.in_place && (OneToken || params.write_indices.data == nullptr));
    }
    if (span.length > 0) {
      const float o = advance(params, Token<Layout>(params, loaded, head_gates), state);
      store_output<Layout>(params, at, first_column, slot < 0 ? 0 : o);
    }
    if (slot < 0) {
      continue;
    }
    state.store(params.final(params.slots.checked(target), head));
    for (; kCheckpoints && t < span.length && params.checkpoints.end(checkpoint) <= at.token + 1;
         ++checkpoint) {
      state.store(params.final(params.slots.checked(params.checkpoints.slots[checkpoint]), head));
    }
  } while (++t < span.length);
}

/// The most blocks a multiprocessor whose registers hold the kernel without spills.
template <class Layout, bool OneToken>
inline constexpr int kMinBlocks =
    OneToken || (Layout::kColumns < 8 && Layout::kAccess != Access::kColumnVectors) ? 4 : 3;

template <class Layout, bool OneToken>
__global__ void __launch_bounds__(kRecurrentThreads, kMinBlocks<Layout, OneToken>)
    comba_recurrent(const __grid_constant__ RecurrentParams params) {
  if constexpr (OneToken) {
    pdl_wait_and_launch_dependents();
  }
  run_sequence<Layout, OneToken>(params, params.first_sequence + static_cast<int>(blockIdx.z),
                                 static_cast<int>(blockIdx.y));
  // Beside the chunk kernel, one block waits, so that this kernel's end implies that one's.
  if (!OneToken && blockIdx.x + blockIdx.y == 0 && blockIdx.z + 1 == gridDim.z) {
    pdl_wait();
  }
}

}  // namespace longwave::comba
