// Outside PyTorch's stable ABI, which has no typed exceptions. PyTorch 2.16 picks the
// Python exception by the subclass of c10::Error, and raises std::invalid_argument as RuntimeError.
//
// From libc10 this file needs only c10::Error, with its constructor from a message alone. Both are
// the same in PyTorch 2.10 and 2.16. The subclasses' constructors that TORCH_CHECK_VALUE calls are
// not: a build that used them on 2.16 would not load on 2.10.
#undef TORCH_TARGET_VERSION

#include "errors.h"

#include <c10/util/Exception.h>

#include <array>
#include <cstddef>
#include <new>
#include <stdexcept>
#include <string>

namespace longwave::binding {
namespace {

/// Has spare room, so that libc10's constructor stays in bounds if a later release adds members.
template <class Error>
struct Padded : Error {
  explicit Padded(const char* message) : Error(std::string(message)) {}
  std::array<std::byte, 256> spare{};
};

}  // namespace

void rethrow_for_pytorch() {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    throw Padded<c10::ValueError>(error.what());
  } catch (const std::bad_alloc&) {
    throw Padded<c10::OutOfMemoryError>("Longwave ran out of host memory");
  }
}

}  // namespace longwave::binding
