# Adds the GPU back ends to the library.

if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "The GPUs of the portable kernels")
endif()
set(LONGWAVE_CUTLASS_INCLUDE_DIR "" CACHE PATH
    "CUTLASS's include folder; by default, that of the Python package nvidia-cutlass")

enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

if(NOT LONGWAVE_CUTLASS_INCLUDE_DIR)
  python_package_dir(cutlass_dir cutlass_library)
  set(LONGWAVE_CUTLASS_INCLUDE_DIR ${cutlass_dir}/source/include)
endif()

# Compiles the files that match the patterns after `architectures` into the library.
function(add_kernels target architectures)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target} OBJECT ${sources})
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

# Kernels on device/products.cuh serve both back ends.
set(for_both src/based/scan/*.cu src/comba/chunked/*.cu)
add_kernels(longwave_sm90 90a-real src/*/sm90/*.cu ${for_both})
target_compile_definitions(longwave_sm90 PRIVATE LONGWAVE_SM90)
add_kernels(longwave_portable "${CMAKE_CUDA_ARCHITECTURES}"
            src/*/portable/*.cu src/runtime/*.cu ${for_both})

file(GLOB launch_sources CONFIGURE_DEPENDS src/*/gpu.cpp src/runtime/*.cpp)
target_sources(longwave PRIVATE ${launch_sources})
set_target_properties(longwave PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_link_libraries(longwave PRIVATE CUDA::cudart_static)
