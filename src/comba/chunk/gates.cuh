// The gates of one chunk, as the chunked form uses them.
#pragma once

#include <cstdint>
#include <numbers>

#include "comba/gates.cuh"
#include "comba/plan.h"
#include "common/sequences.h"
#include "common/strided.h"
#include "device/numeric.cuh"

namespace longwave::comba {

struct alignas(16) Gates {
  float log_decay[kChunk];  ///< G, the running sum of g inside the chunk, in base 2
  float log_seen[kChunk];   ///< the same for the state as the token reads it
  float beta[kChunk];
};

/// A head's activation of raw gates, for a lane's two tokens. By default there is none.
class LaneActivation {
 public:
  LaneActivation() = default;
  __device__ LaneActivation(const GateActivation& activation, int head, bool is_half)
      : has_rate_(activation.a_log.exists()), beta_max_(activation.beta_max) {
    const GateActivation::Head loaded = activation.load(head);
    rate_ = activation.rate(loaded, is_half);
    bias_ = activation.biased(0, loaded, is_half);
  }

  __device__ void apply(float (&g)[2], float (&beta)[2]) const {
    if (has_rate_) {
      g[0] = -rate_ * softplus(g[0] + bias_);
      g[1] = -rate_ * softplus(g[1] + bias_);
    }
    if (beta_max_ > 0) {
      beta[0] = beta_max_ * sigmoid(beta[0]);
      beta[1] = beta_max_ * sigmoid(beta[1]);
    }
  }

 private:
  bool has_rate_ = false;
  float beta_max_ = 0;
  float rate_ = 0;
  float bias_ = 0;
};

/// Only forward passes see raw gates.
template <class T, class Pass>
__device__ LaneActivation head_activation(const GateActivation& activation, int head) {
  return Pass::kForward ? LaneActivation(activation, head, kIsFloat16<T>) : LaneActivation();
}

/// A warp's copy of a chunk's gates, two adjacent tokens a lane.
class LaneGates {
 public:
  /// Tokens past the span's end get g = beta = 0, and so leave the state alone.
  template <class T>
  __device__ void load(const GateTensor& g, const GateTensor& beta, const Span& span, int head,
                       const LaneActivation& activation = {}) {
    std::uint32_t bits[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = span.first + min(2 * lane_index() + i, span.length - 1);
      bits[i][0] = g.load(span.batch, token, head);
      bits[i][1] = beta.load(span.batch, token, head);
    }
    __syncwarp();  // or ptxas delays the loads of beta until those of g have arrived
    float gates[2] = {g.convert<T>(bits[0][0]), g.convert<T>(bits[1][0])};
    float steps[2] = {beta.convert<T>(bits[0][1]), beta.convert<T>(bits[1][1])};
    activation.apply(gates, steps);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = 2 * lane_index() + i < span.length;
      const float gate = exists ? gates[i] : 0;
      // Not fmaxf, which would hide a NaN.
      log_decay_[i] = (gate < kLowestGate ? kLowestGate : gate) * std::numbers::log2e_v<float>;
      beta_[i] = exists ? steps[i] : 0;
    }
    float sum = log_decay_[0] + log_decay_[1];
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      sum += lane_index() >= distance ? earlier : 0;
    }
    log_decay_[0] = sum - log_decay_[1];
    log_decay_[1] = sum;
  }

  __device__ void store(Gates& gates, bool before_decay) const {
    const float previous = __shfl_up_sync(kAllLanes, log_decay_[1], 1);
    const float2 after{log_decay_[0], log_decay_[1]};
    const float2 before{lane_index() == 0 ? 0 : previous, log_decay_[0]};
    reinterpret_cast<float2*>(gates.log_decay)[lane_index()] = after;
    reinterpret_cast<float2*>(gates.log_seen)[lane_index()] = before_decay ? before : after;
    reinterpret_cast<float2*>(gates.beta)[lane_index()] = {beta_[0], beta_[1]};
  }

 private:
  /// exp(-40) wipes a state as well as zero does, and keeps differences of sums finite and exact
  /// enough.
  static constexpr float kLowestGate = -40;

  float log_decay_[2];
  float beta_[2];
};

}  // namespace longwave::comba
