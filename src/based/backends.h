#pragma once

#include "longwave/based.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments with a result that is not empty, and with `scale` set.
namespace longwave::based {

void run_on_cpu(const BasedArgs& args);
void run_on_gpu(const BasedArgs& args, GpuCall& call);

}  // namespace longwave::based
