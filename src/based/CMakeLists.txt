longwave_host_sources(api.cpp cpu/based.cpp)
longwave_launch_sources(dispatch.cpp)
longwave_kernel_sources(generic
  passes.cu quadratic/quadratic.cu quadratic/prefix.cu recurrent/recurrent.cu)
longwave_kernel_sources(sm80 chunk/launch.cu)
longwave_kernel_sources(sm90 chunk/launch.cu)
