#pragma once

#include "longwave/gated_rms_norm.h"

namespace longwave {
class GpuCall;
}

// Back ends take checked arguments, with D of 1 or more.
namespace longwave::norm {

void forward_on_cpu(const GatedRmsNormArgs& args);
void forward_on_gpu(GatedRmsNormArgs args, GpuCall& call);

void backward_on_cpu(const GatedRmsNormBackwardArgs& args);
void backward_on_gpu(GatedRmsNormBackwardArgs args, GpuCall& call);

}  // namespace longwave::norm
