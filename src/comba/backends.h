#pragma once

#include "longwave/comba.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments with a result that is not empty, and with `scale` set.
namespace longwave::comba {

void run_on_cpu(const CombaArgs& args);
void run_on_gpu(const CombaArgs& args, GpuCall& call);

}  // namespace longwave::comba
