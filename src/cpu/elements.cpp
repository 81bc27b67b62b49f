#include "cpu/elements.h"

#include <vector>

#include "cpu/float16.h"

namespace longwave {
namespace {

float read(const void* source, DType dtype) {
  if (dtype == DType::kFloat32) {
    return *static_cast<const float*>(source);
  }
  const std::uint16_t bits = *static_cast<const std::uint16_t*>(source);
  return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
}

void write(void* target, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    *static_cast<float*>(target) = value;
  } else {
    *static_cast<std::uint16_t*>(target) =
        dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

}  // namespace

float load(const TensorView& element) { return read(element.data, element.dtype); }

void store(const MutableTensorView& element, float value) {
  write(element.data, element.dtype, value);
}

void load_row(const TensorView& row, std::span<float> values) {
  for (std::int64_t i = 0; i < row.shape[0]; ++i) {
    values[i] = read(address(row, i * row.strides[0]), row.dtype);
  }
}

void store_row(const MutableTensorView& row, std::span<const float> values) {
  for (std::int64_t i = 0; i < row.shape[0]; ++i) {
    write(address(row, i * row.strides[0]), row.dtype, values[i]);
  }
}

void zero_padding(const MutableTensorView& tensor, const Sequences& sequences, const Slots& slots) {
  const std::vector<float> zeros(tensor.shape[3]);
  const auto zero = [&](const Span& span) {
    for (int t = span.first; t < span.first + span.length; ++t) {
      for (std::int64_t head = 0; head < tensor.shape[2]; ++head) {
        store_row(at(tensor, span.batch, t, head), zeros);
      }
    }
  };
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    if (slots[sequence] < 0) {
      zero(sequences[sequence]);
    }
  }
  if (sequences.packed()) {
    zero(sequences.tail());
  }
}

}  // namespace longwave
