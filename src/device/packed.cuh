// The unit of an elementwise kernel's global accesses.
#pragma once

#include "device/numeric.cuh"

namespace longwave {

/// `Count` adjacent elements as they lie in memory, where one instruction moves them.
template <class T, int Count>
struct Packed {
  static constexpr int kPerWord = 4 / sizeof(T);
  using Bits = Words<Count / kPerWord>;

  Bits bits;

  /// Zeros, and no access, unless they exist.
  __device__ static Packed load(const T* from, bool exist) {
    return {exist ? *reinterpret_cast<const Bits*>(from) : Bits{}};
  }

  __device__ static Packed round(const float (&x)[Count]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Count; i += kPerWord) {
      packed.bits.words[i / kPerWord] = word_of<T>(x[i], x[i + kPerWord - 1]);
    }
    return packed;
  }

  __device__ float operator[](int i) const {
    return element_of<T>(bits.words[i / kPerWord], i % kPerWord);
  }

  __device__ void store(T* to, bool exist) const {
    const Bits whole = bits;  // or the compiler may store it word by word
    if (exist) {
      *reinterpret_cast<Bits*>(to) = whole;
    }
  }
};

}  // namespace longwave
