#pragma once

#include <cstdint>

#include "longwave/tensor.h"
#include "runtime/gpu_call.h"

namespace longwave {

/// Adds up the partial results of `count` blocks in a fixed order. Each has the shape of `target`,
/// which has one or two axes and any floating dtype. Block b's element (i, j) is
/// `partials[b * stride + i * columns + j]`.
void launch_column_sums(const float* partials, int count, std::int64_t stride,
                        const MutableTensorView& target, GpuCall& call);

}  // namespace longwave
