longwave_host_sources(api.cpp cpu/backward.cpp cpu/forward.cpp value_checks.cpp)
longwave_launch_sources(dispatch.cpp)
longwave_kernel_sources(generic
  chunk/normalize.cu chunk/scan.cu chunk/schedule.cu raw_gates.cu recurrent/backward.cu
  recurrent/forward.cu)
longwave_kernel_sources(sm80 chunk/sm80/backward.cu chunk/sm80/forward.cu)
longwave_kernel_sources(sm90 chunk/sm90/backward.cu chunk/sm90/forward.cu chunk/sm90/gradients.cu)
