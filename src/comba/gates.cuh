// The activation of raw gates.
#pragma once

#include <cstdint>
#include <numbers>

#include "device/float_tensor.cuh"
#include "device/numeric.cuh"
#include "longwave/comba.h"

namespace longwave::comba {

/// Keeps its relative precision for a very negative x, which is where a head remembers longest.
__device__ inline float softplus(float x) {
  const float e = fast_exp(-fabsf(x));
  const float series = e * fmaf(e, fmaf(e, fmaf(e, -0.25F, 1 / 3.0F), -0.5F), 1);
  return __fadd_rn(fmaxf(x, 0),
                   e < 0x1p-5F ? series : __fmul_rn(fast_log2(1 + e), std::numbers::ln2_v<float>));
}

/// One head's activation of raw gates. By default there is none.
struct HeadActivation {
  bool has_rate = false;
  float beta_max = 0;  ///< 0 if beta is not raw
  float rate = 0;      ///< exp(A_log)
  float bias = 0;

  [[nodiscard]] __device__ float log_gate(float g) const {
    return has_rate ? -rate * softplus(g + bias) : g;
  }
  [[nodiscard]] __device__ float step(float beta) const {
    return beta_max > 0 ? beta_max * sigmoid(beta) : beta;
  }
};

/// CombaRawGates in a kernel.
struct GateActivation {
  /// A head's A_log and dt_bias, as loaded.
  struct Head {
    std::uint32_t a_log = 0;
    std::uint32_t dt_bias = 0;
  };

  FloatTensor a_log, dt_bias;
  float beta_max;

  explicit GateActivation(const CombaRawGates& raw)
      : a_log(raw.a_log.value_or(TensorView{})),
        dt_bias(raw.dt_bias.value_or(TensorView{})),
        beta_max(raw.beta_max.value_or(0)) {}

  [[nodiscard]] __device__ Head load(int head) const {
    return {a_log.exists() ? a_log.load(head) : 0, dt_bias.exists() ? dt_bias.load(head) : 0};
  }
  [[nodiscard]] __device__ HeadActivation convert(const Head& head, bool is_half) const {
    return {a_log.exists(), beta_max, fast_exp(a_log.convert(head.a_log, is_half)),
            dt_bias.convert(head.dt_bias, is_half)};
  }
};

}  // namespace longwave::comba
