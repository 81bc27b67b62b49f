#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>

#include "errors.h"

namespace longwave::binding {

/// The boxed kernel to register for `function`. It translates the core's exceptions.
template <auto& function>
void boxed(StableIValue* stack, std::uint64_t inputs, std::uint64_t outputs) {
  try {
    TORCH_BOX (&function)(stack, inputs, outputs);
  } catch (...) {
    rethrow_for_pytorch();
  }
}

}  // namespace longwave::binding
