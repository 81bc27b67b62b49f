#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace longwave::device {

/// An mbarrier.
struct Barrier {
  std::uint64_t state;

  __device__ void init(std::uint32_t arrivals) { cuda::ptx::mbarrier_init(&state, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state); }

  __device__ void wait(std::uint32_t parity) {
    [[maybe_unused]] int attempts = 0;
    while (!has_passed(parity)) {
#ifdef LONGWAVE_BOUNDED_WAITS
      if (++attempts == 1 << 20) {
        __trap();
      }
#endif
    }
  }

#ifdef LONGWAVE_SM90
  /// Arrives, and holds the phase open until TMA has delivered `bytes`.
  __device__ void arrive_and_expect(std::uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state, bytes);
  }
#endif

 private:
  __device__ bool has_passed(std::uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    return cuda::ptx::mbarrier_try_wait_parity(&state, parity);
#else
    return cuda::ptx::mbarrier_test_wait_parity(&state, parity);
#endif
  }
};

/// One phase of a barrier, for a part of a kernel that need not count them.
struct Phase {
  Barrier& barrier;
  unsigned number;

  __device__ void wait() const { barrier.wait(number % 2); }
};

}  // namespace longwave::device
