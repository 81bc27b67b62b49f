# For CMAKE_PROJECT_INCLUDE. The host code of a CUDA file is the same for every GPU.
cmake_language(DEFER CALL set_target_properties longwave_generic longwave_sm80
  PROPERTIES CUDA_CUBIN_COMPILATION ON)
