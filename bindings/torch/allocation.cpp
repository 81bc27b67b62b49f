// Outside PyTorch's stable ABI, whose allocations turn every exception into one error code, and in
// 2.10 and 2.11 print its C++ stack.
//
// The two entry points below are the same in PyTorch 2.10 and 2.16. Their result is built in place
// and destroyed through the stable ABI, so nothing here depends on the layout of a TensorImpl.
#undef TORCH_TARGET_VERSION

#include "allocation.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/new_empty_ops.h>
#include <ATen/ops/new_empty_strided_ops.h>

#include <new>

namespace longwave::binding {
namespace {

c10::SymIntArrayRef symbolic(std::span<const std::int64_t> values) {
  return c10::fromIntArrayRefKnownNonNegative({values.data(), values.size()});
}

bool is_on_cpu(AtenTensorHandle tensor) {
  std::int32_t type = 0;
  return aoti_torch_get_device_type(tensor, &type) == AOTI_TORCH_SUCCESS &&
         type == aoti_torch_device_type_cpu();
}

}  // namespace

AtenTensorHandle allocate_tensor(AtenTensorHandle tensor, std::span<const std::int64_t> sizes,
                                 std::span<const std::int64_t> strides, std::int32_t dtype) {
  const auto& like = *reinterpret_cast<const at::Tensor*>(tensor);
  const auto type = static_cast<c10::ScalarType>(dtype);
  try {
    return reinterpret_cast<AtenTensorHandle>(
        strides.empty()
            ? new at::Tensor(at::_ops::new_empty::call(like, symbolic(sizes), type, {}, {}, {}))
            : new at::Tensor(at::_ops::new_empty_strided::call(
                  like, symbolic(sizes), symbolic(strides), type, {}, {}, {})));
  } catch (const c10::Error&) {
    if (is_on_cpu(tensor)) {  // whose allocator throws a plain c10::Error
      throw std::bad_alloc();
    }
    throw;
  }
}

}  // namespace longwave::binding
