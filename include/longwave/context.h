#pragma once

#include <cstddef>

struct CUstream_st;

namespace longwave {

/// What a call needs besides its tensors. Calls on CPU tensors need none of it.
struct Context {
  /// Scratch memory on the tensors' device, of any content and alignment. The call owns it until
  /// its work on the stream has finished.
  void* workspace = nullptr;
  /// At least what the operator's `workspace_bytes` returned for the same arguments.
  std::size_t workspace_bytes = 0;
  /// A `cudaStream_t` of the tensors' device.
  CUstream_st* stream = nullptr;
};

}  // namespace longwave
