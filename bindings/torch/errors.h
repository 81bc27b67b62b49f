#pragma once

namespace longwave::binding {

/// Rethrows the exception being handled, as the C++ type that PyTorch turns into the documented
/// Python exception: std::invalid_argument becomes ValueError, and std::bad_alloc
/// torch.OutOfMemoryError. Other types pass unchanged.
[[noreturn]] void rethrow_for_pytorch();

}  // namespace longwave::binding
