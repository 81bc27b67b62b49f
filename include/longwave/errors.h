#pragma once

#include <stdexcept>

namespace longwave {

// A wrong shape, dtype, device, size or index value throws std::invalid_argument before any work.

/// The arguments are valid, but this build has no kernel for them on their device.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The CUDA runtime or driver reported a failure.
class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace longwave
