# Adds the GPU back ends to the library.

if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "The GPUs of all kernels but Hopper's")
endif()
set(LONGWAVE_PORTABLE_ARCHITECTURES "" CACHE STRING
    "The GPUs of the portable back end's own kernels; by default, CMAKE_CUDA_ARCHITECTURES")
set(LONGWAVE_CUTLASS_INCLUDE_DIR "" CACHE PATH
    "CUTLASS's include folder; by default, that of the Python package nvidia-cutlass")

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.8)
  message(FATAL_ERROR "Longwave needs CUDA 12.8 or later, but ${CMAKE_CUDA_COMPILER} is "
                      "${CMAKE_MATCH_1}. Set CUDACXX to a newer nvcc, or LONGWAVE_CUDA to OFF for "
                      "the CPU back end alone.")
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

if(NOT LONGWAVE_CUTLASS_INCLUDE_DIR)
  python_package_dir(cutlass_dir cutlass_library)
  set(LONGWAVE_CUTLASS_INCLUDE_DIR ${cutlass_dir}/source/include)
endif()

function(add_kernel_family target architectures)
  add_library(${target} OBJECT)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_compile_features(${target} PRIVATE cuda_std_20)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  # An assert in a kernel makes ptxas serialise its wgmma instructions, so no build type has any.
  target_compile_definitions(${target} PRIVATE
    NDEBUG $<$<BOOL:${LONGWAVE_BOUNDED_WAITS}>:LONGWAVE_BOUNDED_WAITS>)
  target_include_directories(${target} PRIVATE include src)
  target_include_directories(${target} SYSTEM PRIVATE ${LONGWAVE_CUTLASS_INCLUDE_DIR})
  target_sources(longwave PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

if(NOT LONGWAVE_PORTABLE_ARCHITECTURES)
  set(LONGWAVE_PORTABLE_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endif()

# Kernels that every GPU runs, those that only GPUs without wgmma run by default, and Hopper's.
add_kernel_family(longwave_generic "${CMAKE_CUDA_ARCHITECTURES}")
add_kernel_family(longwave_sm80 "${LONGWAVE_PORTABLE_ARCHITECTURES}")
add_kernel_family(longwave_sm90 90a-real)
if(LONGWAVE_SM80_ON_HOPPER)
  # The A100's PTX, assembled for Hopper. CUDA_ARCHITECTURES cannot express that pair.
  foreach(target longwave_generic longwave_sm80)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(${target} PRIVATE --generate-code=arch=compute_80,code=sm_90)
  endforeach()
endif()

set_target_properties(longwave PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_link_libraries(longwave PRIVATE CUDA::cudart_static)
