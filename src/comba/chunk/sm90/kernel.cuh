// A walk on Hopper: a block takes 64 or 128 value columns of one head through a segment's chunks.
// The equations are in comba/chunk/params.cuh.
//
// Roles      move.cuh   One thread loads Q, K and P; one loads V and stores O; two warps take turns
//                       at summing gates.
//            mix.cuh    Up to three warpgroups take turns at T and A, which do not need the state.
//                       At K = 256 they do so in a pass of their own, and a thread loads the
//                       result.
//            recur.cuh  One or two warpgroups hold S^T in registers, and do the rest.
// Shared     Two to five stages of Q, K and P (48 KB at K = 128); up to three of T and A (16 KB),
//            and of V (8 KB a recurring warpgroup), which O overwrites.
// Barriers   readers: Q and P, filled by TMA; drained once the recurring warps have read the state.
//            keys:    K, filled by TMA and a gate warp; drained once they have updated it.
//            norms:   filled by the recurring warps of a wide block; drained with the keys.
//            wy:  filled by a mixing warpgroup; drained by the recurring warps.
//            values:  filled by TMA; drained by the recurring warps once O stands there.
//
// The roles' loops together must stay under the 32 KB of the instruction cache, which is why the
// mixing warps share one branch-free path although their rows differ in length.
#pragma once

#include "comba/chunk/sm90/mix.cuh"
#include "comba/chunk/sm90/move.cuh"
#include "comba/chunk/sm90/recur.cuh"
#include "comba/chunk/sm90/traits.cuh"

namespace longwave::comba::sm90 {

template <class C>
__device__ void set_up(Shared<C>& shared, int group, int warp) {
  if (threadIdx.x == 0) {
    constexpr int kConsumers = std::max(C::kStateGroups * kWarpgroupThreads, 1);
    shared.readers.init(1, kConsumers);
    shared.keys.init(C::kWyGroups > 0 ? 1 + kWarpThreads : 1, kConsumers);
    shared.wy.init(C::kWyGroups > 0 ? kWarpgroupThreads : 1, kConsumers);
    shared.values.init(1, kConsumers);
    shared.norms.init(kConsumers, 1);
  }
  static_assert(C::kWarpgroups >= C::kWyStages);
  if (group < C::kWyStages) {
    clear_upper_triangle(shared.mixer_slots[group], warp);
  }
  fence_proxy_async(Arch{});
  __syncthreads();
}

template <class C>
__device__ void move(const Params& params, Shared<C>& shared, const WorkItem& work, int warp) {
  if constexpr (C::kWyGroups > 0) {
    if (warp < kGateWarps) {
      sum_gates(params, shared, work, warp);
      return;
    }
  }
  if (!elect_one()) {
    return;
  }
  if (warp == kGateWarps) {
    load_keys(params, shared, work);
  } else if (warp > kGateWarps && C::kStateGroups == 0) {
    store_prepared(shared, work);
  } else if (warp > kGateWarps) {
    move_values(params, shared, work);
  } else if (C::kWyGroups == 0 && warp == 0) {
    load_prepared(shared, work);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    comba_chunk(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= Arch::kSharedLimit);
  auto& shared = shared_memory<Shared<C>>();
  const int group = warp_index() / kWarpgroupWarps;
  const int warp = warp_index() % kWarpgroupWarps;
  const WorkItem work = find_work_item<C::kPass, C::kColumns>(params);
  // A replay runs beside the reverse pass, which has waited for what both need.
  constexpr bool kFollows = C::kPass == Pass::kReplay && C::kStateGroups > 0;
  if constexpr (C::kPass == Pass::kReverse) {
    pdl_wait();
  }
  pdl_launch_dependents();
  set_up(shared, group, warp);
  if constexpr (!kFollows) {
    pdl_wait();
  }
  if (work.is_empty(C::kColumns)) {
    return;
  }

  if (group == 0) {
    set_max_registers<C::kProducerRegisters, C::kLaunchRegisters>(Arch{});
    move(params, shared, work, warp);
  } else if (group <= C::kWyGroups) {
    if constexpr (C::kWyGroups > 0) {
      set_max_registers<C::kWyRegisters, C::kLaunchRegisters>(Arch{});
      mix(params, shared, work, group - 1, warp);
    }
  } else if constexpr (C::kStateGroups > 0) {
    set_max_registers<C::kStateRegisters, C::kLaunchRegisters>(Arch{});
    recur(params, shared, work, group - 1 - C::kWyGroups, warp);
    if constexpr (kFollows) {
      pdl_wait();  // so that this kernel's end implies that one's
    }
  }
}

}  // namespace longwave::comba::sm90
