#pragma once

#include "longwave/errors.h"
#include "runtime/checks.h"

namespace longwave {

/// Versions are CUDA's, 1000 major + 10 minor; a driver of 0 is none. A runtime works with any
/// driver of its own major version or a later one.
inline void check_driver_version(int driver, int runtime) {
  const auto text = [](int version) { return concat(version / 1000, '.', version % 1000 / 10); };
  if (driver == 0) {
    throw CudaError("Longwave found no NVIDIA driver.");
  }
  if (driver / 1000 < runtime / 1000) {
    throw CudaError(concat("This Longwave was built with CUDA ", text(runtime),
                           ", but the NVIDIA driver supports only CUDA ", text(driver),
                           ". Update the driver, or build Longwave with CUDA 12.8."));
  }
}

}  // namespace longwave
