longwave_host_sources(api.cpp cpu.cpp)
longwave_launch_sources(dispatch.cpp)
longwave_kernel_sources(generic backward.cu forward.cu step.cu)
