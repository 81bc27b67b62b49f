// Hand-over of shared-memory buffers between warps with different roles.
#pragma once

#include <cstdint>
#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>

#include "device/mbarrier.cuh"
#include "device/numeric.cuh"

namespace longwave::device {

/// Sets the registers of each thread in the warpgroup, which all started with `AtLaunch`.
template <int Count, int AtLaunch>
__device__ inline void set_registers() {
  if constexpr (Count > AtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  } else if constexpr (Count < AtLaunch) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
  }
}

/// True in one lane of the warp. Unlike a test of the lane's index, this lets ptxas issue TMA from
/// uniform registers without a loop over the lanes.
__device__ inline bool elect_one() { return cute::elect_one_sync() != 0; }

/// Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma.
__device__ inline void fence_for_async_units() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

/// Buffers used in turn: use n takes slot n % Slots, once use n - Slots is drained.
///
/// A barrier tells only two phases apart, so a waiter must see each of its phases. When `Sharers`
/// parties take turns at waiting, there are that many barriers a slot, and each keeps its waiter.
template <int Slots, int Sharers = 1>
class Ring {
 public:
  __device__ void init(int arrivals_to_fill, int arrivals_to_drain) {
    for (unsigned i = 0; i < kBarriers; ++i) {
      filled_[i].init(arrivals_to_fill);
      drained_[i].init(arrivals_to_drain);
    }
  }

  __device__ static unsigned slot(unsigned use) { return use % Slots; }
  __device__ Barrier& filled(unsigned use) { return filled_[use % kBarriers]; }
  __device__ Barrier& drained(unsigned use) { return drained_[use % kBarriers]; }

  __device__ void wait_filled(unsigned use) { filled(use).wait(use / kBarriers % 2); }
  __device__ void wait_drained(unsigned use) { drained(use).wait(use / kBarriers % 2); }
  __device__ void wait_free(unsigned use) {
    if (use >= Slots) {
      wait_drained(use - Slots);
    }
  }

 private:
  static constexpr unsigned kBarriers = Slots * Sharers;

  Barrier filled_[kBarriers];
  Barrier drained_[kBarriers];
};

}  // namespace longwave::device
