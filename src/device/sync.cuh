// Waiting for some of a block's warps, and for the kernel ahead in the stream.
#pragma once

namespace longwave::device {

/// A hardware barrier for `threads` threads, in whole warps. Number 0 is __syncthreads's.
struct NamedBarrier {
  int number;
  int threads;

  __device__ void arrive_and_wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
};

/// A barrier that roles come to from different places, which __syncthreads and bar.sync forbid.
struct Meeting {
  int number;
  int threads;

  __device__ void arrive_and_wait() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("barrier.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
};

/// Lets a following launch with `overlaps_previous` begin its set-up.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns when the kernel ahead has ended and its writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace longwave::device
