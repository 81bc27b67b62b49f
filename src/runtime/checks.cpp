#include "runtime/checks.h"

#include <algorithm>
#include <span>

#include "common/views.h"

namespace longwave {
namespace {

std::string_view dtype_name(DType dtype) {
  switch (dtype) {
    case DType::kUInt8:
      return "uint8";
    case DType::kBool:
      return "bool";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kFloat32:
      return "float32";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      break;
  }
  return "int64";
}

std::string device_name(int device) { return device == kCpu ? "cpu" : concat("cuda:", device); }

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t extent : shape) {
    text += text.empty() ? "" : ", ";
    text += extent == kAny ? "*" : std::to_string(extent);
  }
  return concat('(', text, ')');
}

}  // namespace

Argument::Argument(std::string_view name, const TensorView& view) : name_(name), view_(view) {
  if (view.rank < 0 || view.rank > kMaxRank) {
    reject(name, concat("at most ", kMaxRank, " axes"), view.rank);
  }
  for (const std::int64_t extent : shape_of(view)) {
    if (extent < 0) {
      reject(name, "extents of 0 or more", extent);
    }
  }
  if (view.device < kCpu) {
    reject(name, "kCpu or the index of a CUDA device", view.device);
  }
  if (is_empty(view)) {
    return;
  }
  if (view.data == nullptr) {
    reject(name, "the address of a tensor", "a null pointer");
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % element_bytes(view.dtype) != 0) {
    reject(name, concat("an address aligned for ", dtype_name(view.dtype)), view.data);
  }
}

Argument::Argument(std::string_view name, const MutableTensorView& view)
    : Argument(name, TensorView(view)) {
  if (may_overlap_itself(view)) {
    reject(name, "a tensor whose elements do not overlap, as it is written",
           concat("shape ", shape_text(shape_of(view_)), " with strides ",
                  shape_text(std::span(view.strides).first(view.rank))));
  }
}

const Argument& Argument::has_shape(std::string_view axes,
                                    std::initializer_list<std::int64_t> extents) const {
  const auto fits = [](std::int64_t wanted, std::int64_t extent) {
    return wanted == kAny || wanted == extent;
  };
  if (!std::ranges::equal(extents, shape_of(view_), fits)) {
    reject(name_, concat("shape ", axes, " = ", shape_text(extents)), shape_text(shape_of(view_)));
  }
  return *this;
}

const Argument& Argument::has_shape_of(const Argument& other) const {
  if (!std::ranges::equal(shape_of(other.view_), shape_of(view_))) {
    reject(name_, concat("the shape of ", other.name_, ", ", shape_text(shape_of(other.view_))),
           shape_text(shape_of(view_)));
  }
  return *this;
}

const Argument& Argument::has_width(std::string_view axis, std::int64_t least,
                                    std::int64_t most) const {
  const std::int64_t width = shape_of(view_).back();
  if (width < least || width > most) {
    reject(name_, concat(axis, " from ", least, " to ", most), width);
  }
  return *this;
}

const Argument& Argument::is_floating() const {
  if (view_.dtype != DType::kBFloat16 && view_.dtype != DType::kFloat16 &&
      view_.dtype != DType::kFloat32) {
    reject(name_, "dtype bfloat16, float16 or float32", dtype_name(view_.dtype));
  }
  return *this;
}

const Argument& Argument::is_integer() const {
  if (view_.dtype != DType::kInt32 && view_.dtype != DType::kInt64) {
    reject(name_, "dtype int32 or int64", dtype_name(view_.dtype));
  }
  return *this;
}

const Argument& Argument::has_dtype(DType dtype) const {
  if (view_.dtype != dtype) {
    reject(name_, concat("dtype ", dtype_name(dtype)), dtype_name(view_.dtype));
  }
  return *this;
}

const Argument& Argument::has_dtype_of(const Argument& other) const {
  if (view_.dtype != other.view_.dtype) {
    reject(name_, concat("the dtype of ", other.name_, ", ", dtype_name(other.view_.dtype)),
           dtype_name(view_.dtype));
  }
  return *this;
}

const Argument& Argument::is_float32_or_has_dtype_of(const Argument& other) const {
  if (view_.dtype != DType::kFloat32 && view_.dtype != other.view_.dtype) {
    reject(name_,
           concat("float32 or the dtype of ", other.name_, ", ", dtype_name(other.view_.dtype)),
           dtype_name(view_.dtype));
  }
  return *this;
}

const Argument& Argument::is_on_device_of(const Argument& other) const {
  if (view_.device != other.view_.device) {
    reject(name_, concat("the device of ", other.name_, ", ", device_name(other.view_.device)),
           device_name(view_.device));
  }
  return *this;
}

const Argument& Argument::is_like(const Argument& other) const {
  return has_shape_of(other).has_dtype_of(other).is_on_device_of(other);
}

void check_gradient_of(std::string_view name, const std::optional<TensorView>& input,
                       std::string_view gradient_name,
                       const std::optional<MutableTensorView>& gradient) {
  if (input && gradient) {
    Argument(gradient_name, *gradient).is_like(Argument(name, *input));
  } else if (input) {
    reject(gradient_name, concat("a tensor with ", name), "none");
  } else if (gradient) {
    reject(gradient_name, concat("none without ", name), "a tensor");
  }
}

}  // namespace longwave
