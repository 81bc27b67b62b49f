#include "runtime/gpu_call.h"

#include <array>
#include <cstdint>
#include <map>

#include "common/alignment.h"
#include "common/views.h"
#include "runtime/checks.h"
#include "runtime/cuda_status.h"
#include "runtime/settings.h"
#include "runtime/strided_copy.h"

namespace longwave {
namespace {

constexpr std::size_t kWorkspaceAlignment = 256;

/// Calls `compute` once for each key and thread. Each call site has its own table, without a lock.
template <class Key, class Compute>
auto memoised(const Key& key, Compute compute) {
  thread_local std::map<Key, decltype(compute())> table;
  const auto found = table.find(key);
  return found != table.end() ? found->second : table[key] = compute();
}

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "query the GPU");
  return value;
}

DeviceInfo query_device(int device) {
  const int major = device_attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major < 8) {
    throw Unsupported(concat("Longwave needs a GPU of compute capability 8.0 or more; cuda:",
                             device, " has ", major, ".x"));
  }
  return {.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device),
          .use_sm90 = major == 9 && !settings().portable};
}

/// Lets `kernel` ask for the back end's shared memory, and no more even where the GPU has more.
cudaFuncAttributes prepare_kernel(const void* kernel, bool use_sm90) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const auto limit = static_cast<int>((use_sm90 ? Sm90::kSharedLimit : Sm80::kSharedLimit) -
                                      attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
             "raise a kernel's shared memory limit");
  return attributes;
}

}  // namespace

GpuCall::GpuCall(int device)
    : device_(device),
      previous_device_(device),
      info_(memoised(device, [&] { return query_device(device); })) {}

GpuCall::GpuCall(int device, const Context& context) : GpuCall(device) {
  context_ = context;
  measuring_ = false;
  check_cuda(cudaGetDevice(&previous_device_), "find the current GPU");
  // Even if it is current: in a new thread, this binds the context that driver calls need.
  check_cuda(cudaSetDevice(device_), "select the tensors' GPU");
}

GpuCall::~GpuCall() {
  if (previous_device_ != device_) {
    cudaSetDevice(previous_device_);
  }
}

std::size_t GpuCall::workspace_bytes() const {
  return used_bytes_ == 0 ? 0 : used_bytes_ + kWorkspaceAlignment - 1;
}

void* GpuCall::allocate_bytes(std::size_t bytes) {
  const std::size_t offset = used_bytes_;
  used_bytes_ += round_up(bytes, kWorkspaceAlignment);
  if (!measuring_ && workspace_bytes() > context_.workspace_bytes) {
    reject("workspace", concat("at least ", workspace_bytes(), " bytes"), context_.workspace_bytes);
  }
  // A measured address is aligned and not null, like a real one, so that both passes plan alike.
  const std::uintptr_t start =
      measuring_ ? 1 : reinterpret_cast<std::uintptr_t>(context_.workspace);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(round_up(start, kWorkspaceAlignment) + offset);
}

MutableTensorView GpuCall::allocate_like(const TensorView& model) {
  PaddedLayout layout(model);
  layout.view.data = allocate<std::byte>(layout.bytes);
  return layout.view;
}

TensorView GpuCall::aligned_input(const TensorView& view) {
  if (is_empty(view) || has_aligned_rows(view)) {
    return view;
  }
  const MutableTensorView copy = allocate_like(view);
  launch_strided_copy(view, copy, *this);
  return copy;
}

MutableTensorView GpuCall::aligned_output(const MutableTensorView& view) {
  if (is_empty(view) || has_aligned_rows(view)) {
    return view;
  }
  const MutableTensorView stand_in = allocate_like(view);
  pending_copies_.emplace_back(stand_in, view);
  return stand_in;
}

void GpuCall::finish() {
  for (const auto& [stand_in, view] : pending_copies_) {
    launch_strided_copy(stand_in, view, *this);
  }
  pending_copies_.clear();
}

void GpuCall::launch_untyped(const void* kernel, const LaunchShape& shape, const void* params) {
  if (measuring_) {
    return;
  }
  const int ptx_version = memoised(std::pair(kernel, device_), [&] {
    return prepare_kernel(kernel, info_.use_sm90).ptxVersion;
  });

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  // What the kernel was compiled for decides, not the GPU: code from older PTX does not wait.
  if (shape.pdl && ptx_version >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_size > 1 && shape.grid.x % shape.cluster_size == 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster_size, 1, 1};
  }

  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = context_.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  void* argument = const_cast<void*>(params);
  check_cuda(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace longwave
