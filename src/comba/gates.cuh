// The gates of one chunk, as the chunked form uses them.
#pragma once

#include <numbers>

#include "device/numeric.cuh"
#include "device/strided.h"

namespace longwave::comba {

using namespace device;

inline constexpr int kChunk = 64;

/// With G the running sum of g inside the chunk.
struct alignas(16) Gates {
  float log_decay[kChunk];  ///< G_i, in base 2
  float beta[kChunk];
  float from_start[kChunk];  ///< exp(G_i)
  float to_end[kChunk];      ///< exp(G_last - G_i)
};

/// A tensor (B, T, HV) of fp32 or of the kernel's 16-bit type.
struct GateTensor {
  Strided values;
  bool is_float;

  template <class T>
  [[nodiscard]] __device__ float at(int batch, int token, int head) const {
    return is_float ? *values.at<float>(batch, token, head)
                    : static_cast<float>(*values.at<T>(batch, token, head));
  }
};

/// A warp's copy of a chunk's gates, two adjacent tokens a lane.
class LaneGates {
 public:
  /// Tokens past `length` get g = beta = 0, and so leave the state alone.
  template <class T>
  __device__ void load(const GateTensor& g, const GateTensor& beta, int batch, int head,
                       int first_token, int length) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_token + 2 * lane_index() + i;
      log_decay_[i] = token < length ? g.at<T>(batch, token, head) : 0;
      beta_[i] = token < length ? beta.at<T>(batch, token, head) : 0;
    }
#pragma unroll
    for (float& x : log_decay_) {
      x = (x < kLowestGate ? kLowestGate : x) * std::numbers::log2e_v<float>;  // NaN stays NaN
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

  __device__ void store(Gates& gates) const {
    const float total = __shfl_sync(kAllLanes, log_decay_[1], kWarpThreads - 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      gates.log_decay[token] = log_decay_[i];
      gates.beta[token] = beta_[i];
      gates.from_start[token] = fast_exp2(log_decay_[i]);
      gates.to_end[token] = fast_exp2(total - log_decay_[i]);
    }
  }

 private:
  /// exp(-40) wipes a state as well as zero does, and keeps differences of sums finite and exact
  /// enough.
  static constexpr float kLowestGate = -40;

  float log_decay_[2];
  float beta_[2];
};

}  // namespace longwave::comba
