# The functions with which each folder of src/ adds its files to the library.

function(longwave_host_sources)
  target_sources(longwave PRIVATE ${ARGN})
endfunction()

# C++ that needs the CUDA runtime's headers.
function(longwave_launch_sources)
  if(LONGWAVE_CUDA)
    target_sources(longwave PRIVATE ${ARGN})
  endif()
endfunction()

# `family` is one of the object libraries of Cuda.cmake: generic, sm80 or sm90.
function(longwave_kernel_sources family)
  if(LONGWAVE_CUDA)
    target_sources(longwave_${family} PRIVATE ${ARGN})
  endif()
endfunction()
