#pragma once

#include <cstddef>
#include <cstdint>

#include "longwave/context.h"
#include "longwave/errors.h"
#include "longwave/tensor.h"

namespace longwave {

enum class NormGate : std::uint8_t { kSilu, kSigmoid };

/// The norm after a recurrent operator, over the last axis and computed in fp32:
///
///     y = x rsqrt(mean(x^2) + eps) weight silu(gate)
struct GatedRmsNormArgs {
  TensorView x;         ///< (..., D)
  TensorView gate;      ///< like x
  TensorView weight;    ///< (D) in any floating dtype
  MutableTensorView y;  ///< like x
  float eps = 1e-6F;
  NormGate activation = NormGate::kSilu;
};

/// It needs nothing from the forward pass but the inputs. Each gradient is like what it belongs to.
struct GatedRmsNormBackwardArgs {
  TensorView x;
  TensorView gate;
  TensorView weight;
  TensorView d_y;
  MutableTensorView d_x;
  MutableTensorView d_gate;
  MutableTensorView d_weight;
  float eps = 1e-6F;
  NormGate activation = NormGate::kSilu;
};

std::size_t workspace_bytes(const GatedRmsNormArgs& args);
void run(const GatedRmsNormArgs& args, const Context& context = {});

std::size_t workspace_bytes(const GatedRmsNormBackwardArgs& args);
void run(const GatedRmsNormBackwardArgs& args, const Context& context = {});

}  // namespace longwave
