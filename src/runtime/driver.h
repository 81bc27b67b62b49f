#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace longwave {

/// The driver's functions. They are looked up through the runtime, so that the library loads where
/// there is no libcuda.
struct Driver {
  PFN_cuCtxGetCurrent_v4000 get_current_context;
  PFN_cuCtxSetCurrent_v4000 set_current_context;
  PFN_cuCtxGetId_v12000 get_context_id;
  PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map;
};

/// Throws CudaError if the driver is missing or too old for this build.
const Driver& driver();

/// Gives the thread a context on `device` for this object's lifetime.
///
/// A current context on that device is used as it is: it may be a green context or the caller's
/// own. Otherwise the device's primary context stands in, and the thread gets back what it had,
/// even none, so that no context appears on another GPU.
class ContextGuard {
 public:
  explicit ContextGuard(int device);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  const Driver& driver_ = driver();
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

/// Of the current context. No other has it, nor does this one after a cudaDeviceReset.
unsigned long long current_context_id();

}  // namespace longwave
