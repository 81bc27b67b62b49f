// 8-bit integer operands: rounding to them, and the accumulators of their MMAs.
#pragma once

#include <cstdint>

#include "device/fragment.cuh"

namespace longwave {

/// int32 elements, in the layout of an Accumulator.
struct IntAccumulator {
  int x[8];
};

/// An A operand of 16 rows by 32 bytes. With r = lane / 4 and c = 4 (lane % 4), a lane's registers
/// start at (r, c), (r + 8, c), (r, c + 16) and (r + 8, c + 16).
struct ByteFragment {
  std::uint32_t words[4];
};

inline constexpr int kByteFragColumns = 32;

/// Magnitudes order as their bits do, with NaN above all others. So a maximum of these keeps NaN.
__device__ inline unsigned magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

/// The same maximum in each half, of magnitudes and of 16-bit floats.
__device__ inline Pair larger_magnitude_bits(Pair magnitudes, Pair x) {
  return __vmaxu2(magnitudes, x & 0x7fff7fff);
}

/// Rounds to nearest and saturates. NaN gives zero. Hopper converts two floats in one instruction.
__device__ inline std::uint32_t round_to_uint8(float a, float b, float c, float d) {
  const auto pack = [](float low, float high, std::uint32_t upper_half) {
    std::uint32_t word = 0;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(upper_half));
    return word;
  };
  return pack(a, b, pack(c, d, 0));
}

/// n 2^-149 factor + addend, for n under 2^24. The bits of n are that multiple of 2^-149 as a
/// float, and a multiply-add takes subnormals at its full rate.
__device__ inline float subnormal_fma(unsigned n, float factor, float addend) {
  return __fmaf_ieee_rn(__uint_as_float(n), factor, addend);
}

/// `element(i) * factor + Zero` for i from 0 to 15, rounded to nearest. Products must lie in INT8's
/// range.
template <int Zero = 0, class Element>
__device__ inline uint4 round_to_int8(Element element, float factor) {
  // At this size a float's last bit counts 1. The conversion instruction has a quarter of the rate.
  const auto rounded = [&](int i) {
    return __float_as_uint(fmaf(element(i), factor, 0x1.8p23F + Zero));
  };
  const auto word = [&](int i) {
    return __byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40),
                       __byte_perm(rounded(i + 2), rounded(i + 3), 0x40), 0x5410);
  };
  return {word(0), word(4), word(8), word(12)};
}

/// 16 adjacent 16-bit floats, which round to one vector of bytes.
template <class T>
struct Sixteen {
  Words<4> halves[2];

  /// Only `count` exist, a multiple of 8. The others are zero.
  __device__ void load(const T* from, int count) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      halves[i] = 8 * i < count ? reinterpret_cast<const Words<4>*>(from)[i] : Words<4>{};
    }
  }
  [[nodiscard]] __device__ Pair pair(int i) const { return halves[i / 4].words[i % 4]; }
  __device__ float operator[](int i) const { return element_of<T>(pair(i / 2), i % 2); }
};

}  // namespace longwave
