#pragma once

#include <cstddef>

struct CUstream_st;

namespace longwave {

/// Supplies a call's scratch memory on demand, so that it needs no `workspace_bytes` query.
class WorkspaceAllocator {
 public:
  /// Memory on the tensors' device, of any content and alignment, which the call owns until its
  /// work on the stream has finished. A call asks a few times at most, and launches nothing before
  /// its last request, so an exception from here leaves every tensor as it was.
  virtual void* allocate(std::size_t bytes) = 0;

 protected:
  ~WorkspaceAllocator() = default;
};

/// What a call needs besides its tensors. Calls on CPU tensors need none of it.
struct Context {
  /// Scratch memory on the tensors' device, of any content and alignment. The call owns it until
  /// its work on the stream has finished.
  void* workspace = nullptr;
  /// At least what the operator's `workspace_bytes` returned for the same arguments.
  std::size_t workspace_bytes = 0;
  /// A `cudaStream_t` of the tensors' device.
  CUstream_st* stream = nullptr;
  /// If set, it supplies what `workspace` lacks.
  WorkspaceAllocator* allocator = nullptr;
};

}  // namespace longwave
