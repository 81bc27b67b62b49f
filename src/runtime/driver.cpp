#include "runtime/driver.h"

#include <cuda_runtime_api.h>

#include "runtime/checks.h"
#include "runtime/cuda_status.h"
#include "runtime/driver_version.h"

namespace longwave {
namespace {

template <class Function>
void look_up(Function& function, const char* name) {
  constexpr unsigned kAbiVersion = 12000;
  check_cuda(cudaGetDriverEntryPointByVersion(name, reinterpret_cast<void**>(&function),
                                              kAbiVersion, cudaEnableDefault),
             "load the CUDA driver");
  if (function == nullptr) {
    throw CudaError(concat("The CUDA driver does not offer ", name));
  }
}

void check_driver(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) {
    throw CudaError(concat("Longwave failed to ", action, ": driver error ", result));
  }
}

}  // namespace

const Driver& driver() {
  static const Driver found = [] {
    int version = 0;
    check_cuda(cudaDriverGetVersion(&version), "load the CUDA driver");
    check_driver_version(version, CUDART_VERSION);
    Driver functions{};
    look_up(functions.get_current_context, "cuCtxGetCurrent");
    look_up(functions.set_current_context, "cuCtxSetCurrent");
    look_up(functions.get_context_id, "cuCtxGetId");
    look_up(functions.encode_tensor_map, "cuTensorMapEncodeTiled");
    return functions;
  }();
  return found;
}

ContextGuard::ContextGuard(int device) {
  int current = 0;
  check_cuda(cudaGetDevice(&current), "find the current GPU");
  check_driver(driver_.get_current_context(&previous_), "find the current context");
  switched_ = previous_ == nullptr || current != device;
  if (switched_) {
    check_cuda(cudaSetDevice(device), "select the tensors' GPU");
  }
}

ContextGuard::~ContextGuard() {
  if (switched_) {
    driver_.set_current_context(previous_);
  }
}

unsigned long long current_context_id() {
  unsigned long long id = 0;
  check_driver(driver().get_context_id(nullptr, &id), "identify the current context");
  return id;
}

}  // namespace longwave
