// A warpgroup's GEMMs of 64 rows, for kernels that are templates on the architecture.
//
// device/sm80/gemm.cuh and device/sm90/gemm.cuh define the same functions, overloaded on the tag of
// common/arch.h. The file that instantiates a kernel includes one of the two.
//
//     gemm_ab<Mode>(arch, acc, a, b)       acc (+)= a b
//     gemm_abt<Mode>(arch, acc, a, b)      acc (+)= a b^T
//     gemm_wait<Pending>(arch, acc...)     waits for all but the latest `Pending` GEMMs
//     fence_proxy_async(arch)              between ordinary shared-memory accesses and TMA or wgmma
//     set_max_registers<N, AtLaunch>(arch) setmaxnreg
//
// On Hopper a GEMM is asynchronous. On mma.sync each warp has done its 16 rows when the call
// returns, and the last three functions do nothing.
#pragma once

#include "common/arch.h"
#include "device/mma.cuh"

namespace longwave {

/// One more column for a B operand in shared memory, with `set(row, x)`.
template <class Arch, class T, int Rows>
struct ExtraColumn;

}  // namespace longwave
