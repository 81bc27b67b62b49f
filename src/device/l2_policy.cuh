// 16-byte global accesses that set the eviction priority of their lines in L2.
#pragma once

#include <cstdint>

#include "device/numeric.cuh"

namespace longwave {

class L2Policy {
 public:
  __device__ static L2Policy evict_normal() {
    L2Policy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy.bits_));
    return policy;
  }

  /// A later access should restore the normal priority, or the lines crowd out other kernels' data.
  __device__ static L2Policy evict_last() {
    L2Policy policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy.bits_));
    return policy;
  }

  /// Bypasses L1.
  [[nodiscard]] __device__ Words<4> load(const void* from) const {
    Words<4> x;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                 : "l"(from), "l"(bits_));
    return x;
  }

  __device__ void store(void* to, const Words<4>& x) const {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%4], {%0, %1, %2, %3}, %5;" ::"r"(x.words[0]),
                 "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]), "l"(to), "l"(bits_));
  }

 private:
  std::uint64_t bits_;
};

}  // namespace longwave
