// MMA in tf32, which has the precision of fp16 and the range of fp32.
#pragma once

#include <cstdint>

#include "device/fragment.cuh"

namespace longwave {

/// To nearest: mma.sync would truncate, which biases every sum towards zero.
__device__ inline float round_to_tf32(float x) {
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

/// acc += a b^T, for fragments that are exact in tf32.
__device__ inline void mma_tf32_transposed(Accumulator& acc, const Accumulator& a,
                                           const Accumulator& b) {
  // The instruction expects a lane to hold inner indices c and c + 4. Any two will do, as long as a
  // and b use the same.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float* to = acc.x + 4 * (i % 2);
    const float* left = a.x + 4 * (i / 2);
    const float* right = b.x + 2 * i;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
        : "r"(__float_as_uint(left[0])), "r"(__float_as_uint(left[2])),
          "r"(__float_as_uint(left[1])), "r"(__float_as_uint(left[3])),
          "r"(__float_as_uint(right[0])), "r"(__float_as_uint(right[1])));
  }
}

}  // namespace longwave
