longwave_host_sources(api.cpp cpu.cpp)
longwave_kernel_sources(generic kernels.cu)
