// Selects the architecture of a file that is compiled once for each.
#pragma once

#ifdef LONGWAVE_SM90
#include "device/sm90/gemm.cuh"
#else
#include "device/sm80/gemm.cuh"
#endif

namespace longwave {

#ifdef LONGWAVE_SM90
using Arch = Sm90;
#else
using Arch = Sm80;
#endif

}  // namespace longwave
