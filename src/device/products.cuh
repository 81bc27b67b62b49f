// A warpgroup's products, for kernels that are compiled for both back ends.
//
// Both headers offer the same functions: on Hopper they start wgmma, and elsewhere each warp does
// its 16 rows with mma.sync before it returns.
#pragma once

#include "common/arch.h"
#include "device/mma.cuh"

#ifdef LONGWAVE_SM90
#include "device/sm90/gemm.cuh"
#else
#include "device/sm80/gemm.cuh"
#endif

namespace longwave::device {

#ifdef LONGWAVE_SM90
constexpr Backend kBackend = Backend::kSm90;
#else
constexpr Backend kBackend = Backend::kPortable;
#endif
constexpr bool kOnHopper = kBackend == Backend::kSm90;
constexpr std::size_t kSharedLimit = shared_limit(kBackend);

}  // namespace longwave::device
