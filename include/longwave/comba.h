#pragma once

#include <cstddef>
#include <optional>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

/// The gated delta rule with a separate read key. For each sequence and head, a (K, V) state S
/// starts at zero, and each token does
///
///     u = beta (v - exp(g) S^T p)      S = exp(g) S + k u^T      o = S^T (scale q)
struct CombaArgs {
  TensorView q;                  ///< (B, T, H, K)
  TensorView k;                  ///< (B, T, H, K)
  TensorView v;                  ///< (B, T, HV, V), HV a multiple of H
  TensorView p;                  ///< (B, T, H, K)
  TensorView beta;               ///< (B, T, HV), fp32 or the dtype of v
  TensorView g;                  ///< (B, T, HV), fp32 or the dtype of v; a log gate in [-inf, 0]
  MutableTensorView o;           ///< like v
  std::optional<float> scale{};  ///< K^-0.5 when absent
};

std::size_t workspace_bytes(const CombaArgs& args);
void run(const CombaArgs& args, const Context& context = {});

}  // namespace longwave
