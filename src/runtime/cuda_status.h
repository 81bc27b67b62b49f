#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "longwave/errors.h"

namespace longwave {

/// Throws CudaError unless `status` is success. `action` completes "failed to ...".
inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    // Clears the runtime's record of it, or the caller's next check would find it again.
    cudaGetLastError();
    const bool lacks_code =
        status == cudaErrorUnsupportedPtxVersion || status == cudaErrorNoKernelImageForDevice;
    throw CudaError(
        std::string("Longwave failed to ") + action + ": " + cudaGetErrorString(status) +
        (lacks_code ? " Build Longwave with this GPU in CUDAARCHS, or update the driver." : ""));
  }
}

}  // namespace longwave
