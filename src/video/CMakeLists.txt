longwave_host_sources(api.cpp clip.cpp cpu/clip.cpp cpu/head.cpp cpu/paged.cpp)
longwave_launch_sources(dispatch.cpp)
longwave_kernel_sources(generic
  attention/quantized_preprocess.cu scheduler/key_schedule.cu scheduler/schedule.cu)
longwave_kernel_sources(sm80 attention/sm80/launch.cu attention/sm80/launch_quantized.cu)
longwave_kernel_sources(sm90
  attention/sm90/launch_backward.cu attention/sm90/launch_forward.cu attention/sm90/launch_fused.cu
  attention/sm90/launch_quantized.cu)
