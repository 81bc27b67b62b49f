#pragma once

#include <cstddef>
#include <optional>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

/// Causal linear attention with a second-order Taylor weight. With s = scale q_i . k_j and
/// w = 1 + s + s^2 / 2,
///
///     o_i = (sum over j <= i of w v_j) / (sum over j <= i of w + 1e-6)
struct BasedArgs {
  TensorView q;                  ///< (B, T, H, K)
  TensorView k;                  ///< (B, T, H, K)
  TensorView v;                  ///< (B, T, H, V)
  MutableTensorView o;           ///< like v
  std::optional<float> scale{};  ///< K^-0.5 when absent
  bool use_norm = true;          ///< false leaves the division out
};

std::size_t workspace_bytes(const BasedArgs& args);
void run(const BasedArgs& args, const Context& context = {});

}  // namespace longwave
