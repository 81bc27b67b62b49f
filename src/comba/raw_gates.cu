// Raw gates around the backward pass, whose kernels know only activated ones: the activation
// before them, and the chain rule after them. A block takes 64 tokens of 32 heads.
#include "comba/gates.cuh"
#include "comba/kernels.h"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kBlockRows = 64;

struct Params {
  FloatTensor g, beta;
  GateActivation activation;
  MutableFloatTensor d_g, d_beta, d_a_log, d_dt_bias;
  MutableStrided g_buffer, beta_buffer;  ///< fp32: the activated gates, or their gradients
  float2* partial_sums;                  ///< (row blocks, heads), for A_log and dt_bias
  std::int64_t rows;                     ///< B T
  int tokens;
  int heads;

  [[nodiscard]] constexpr std::int64_t row_blocks() const { return ceil_div(rows, kBlockRows); }
};

/// Calls `visit(batch, token, head, g, beta, the head's activation)` for the thread's raw gates.
template <class T, class Visit>
__device__ void for_each_gate(const Params& params, Visit visit) {
  const int head = static_cast<int>(blockIdx.y) * kWarpThreads + lane_index();
  if (head >= params.heads) {
    return;
  }
  const HeadActivation activation =
      params.activation.convert(params.activation.load(head), kIsFloat16<T>);
  for (unsigned i = threadIdx.x / kWarpThreads; i < kBlockRows; i += kWarps) {
    if (const std::int64_t row = std::int64_t{blockIdx.x} * kBlockRows + i; row < params.rows) {
      const int batch = static_cast<int>(row / params.tokens);
      const int token = static_cast<int>(row % params.tokens);
      visit(batch, token, head, params.g.convert<T>(params.g.load(batch, token, head)),
            params.beta.convert<T>(params.beta.load(batch, token, head)), activation);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) activate_gates(const __grid_constant__ Params params) {
  for_each_gate<T>(params,
                   [&](int b, int t, int head, float g, float beta, const auto& activation) {
                     *params.g_buffer.at<float>(b, t, head) = activation.log_gate(g);
                     *params.beta_buffer.at<float>(b, t, head) = activation.step(beta);
                   });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    raw_gate_gradients(const __grid_constant__ Params params) {
  __shared__ float2 warp_sums[kWarps][kWarpThreads];
  float2 sum{0, 0};
  for_each_gate<T>(params,
                   [&](int b, int t, int head, float g, float beta, const auto& activation) {
                     float d_g = *params.g_buffer.at<float>(b, t, head);
                     float d_beta = *params.beta_buffer.at<float>(b, t, head);
                     // A zero stays zero: past the end of `cu_seqlens`, the gates may hold
                     // anything.
                     if (activation.has_rate && d_g != 0) {
                       sum.x += d_g * activation.log_gate(g);
                       d_g *= -activation.rate * sigmoid(g + activation.bias);
                       sum.y += d_g;
                     }
                     if (activation.beta_max > 0 && d_beta != 0) {
                       d_beta *= activation.step(beta) * sigmoid(-beta);
                     }
                     params.d_g.store<T>(b, t, head, d_g);
                     params.d_beta.store<T>(b, t, head, d_beta);
                   });
  warp_sums[threadIdx.x / kWarpThreads][lane_index()] = sum;
  __syncthreads();
  if (const unsigned head = blockIdx.y * kWarpThreads + threadIdx.x;
      threadIdx.x < kWarpThreads && head < params.heads) {
    for (int warp = 1; warp < kWarps; ++warp) {
      sum = {sum.x + warp_sums[warp][threadIdx.x].x, sum.y + warp_sums[warp][threadIdx.x].y};
    }
    params.partial_sums[std::int64_t{blockIdx.x} * params.heads + head] = sum;
  }
}

/// A warp a head.
template <class T>
__global__ void reduce_head_gradients(const __grid_constant__ Params params) {
  const int head = static_cast<int>(blockIdx.x);
  float2 sum{0, 0};
#pragma unroll 8
  for (std::int64_t i = lane_index(); i < params.row_blocks(); i += kWarpThreads) {
    const float2 part = params.partial_sums[i * params.heads + head];
    sum = {sum.x + part.x, sum.y + part.y};
  }
  sum = {sum_over_lanes(sum.x), sum_over_lanes(sum.y)};
  if (lane_index() == 0) {
    params.d_a_log.store<T>(head, 0, 0, sum.x);
    if (params.d_dt_bias.values.data != nullptr) {
      params.d_dt_bias.store<T>(head, 0, 0, sum.y);
    }
  }
}

Params make_params(const CombaBackwardArgs& args, const GateBuffers& buffers) {
  return {.g = FloatTensor(args.g),
          .beta = FloatTensor(args.beta),
          .activation = GateActivation(args.raw_gates),
          .d_g = MutableFloatTensor(args.d_g),
          .d_beta = MutableFloatTensor(args.d_beta),
          .d_a_log = MutableFloatTensor(args.d_a_log.value_or(MutableTensorView{})),
          .d_dt_bias = MutableFloatTensor(args.d_dt_bias.value_or(MutableTensorView{})),
          .g_buffer = MutableStrided(buffers.g),
          .beta_buffer = MutableStrided(buffers.beta),
          .rows = args.g.shape[0] * args.g.shape[1],
          .tokens = static_cast<int>(args.g.shape[1]),
          .heads = static_cast<int>(args.g.shape[2])};
}

void launch_on_gates(void (*kernel)(Params), const Params& params, GpuCall& call) {
  if (params.rows > 0 && params.heads > 0) {
    const dim3 grid(params.row_blocks(), ceil_div(params.heads, kWarpThreads));
    call.launch(kernel, {.grid = grid, .threads = kThreads}, params);
  }
}

}  // namespace

void launch_activation(const CombaBackwardArgs& args, const GateBuffers& activated, GpuCall& call) {
  with_element_type(args.v.dtype, [&]<class T> {
    launch_on_gates(activate_gates<T>, make_params(args, activated), call);
  });
}

void launch_activation_backward(const CombaBackwardArgs& args, const GateBuffers& d_activated,
                                GpuCall& call) {
  Params params = make_params(args, d_activated);
  params.partial_sums = call.allocate<float2>(params.row_blocks() * params.heads);
  with_element_type(args.v.dtype, [&]<class T> {
    launch_on_gates(raw_gate_gradients<T>, params, call);
    if (args.d_a_log && params.heads > 0) {
      call.launch(reduce_head_gradients<T>, {.grid = dim3(params.heads), .threads = kWarpThreads},
                  params);
    }
  });
}

}  // namespace longwave::comba
