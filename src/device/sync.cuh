// Named barriers, and programmatic dependent launch (PDL).
#pragma once

namespace longwave {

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

/// A named barrier that warps may reach at different instructions, which bar.sync forbids.
struct UnalignedNamedBarrier {
  int number;
  int threads;

  __device__ void arrive_and_wait() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("barrier.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
};

/// Lets the next kernel begin its prologue, if it is launched with `LaunchShape::pdl`.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns when the kernel ahead has ended and its writes are visible.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The first line of a kernel that only hides the latency of launches. In this order, the next
/// kernel starts when all but this one have ended, which another library's may rely on.
__device__ inline void pdl_wait_and_launch_dependents() {
  pdl_wait();
  pdl_launch_dependents();
}

}  // namespace longwave
