# The library with its CPU back ends: everything that builds without the CUDA toolkit.

find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB operator_sources CONFIGURE_DEPENDS src/*/*.cpp)
list(FILTER operator_sources EXCLUDE REGEX "/runtime/[^/]*$|/gpu\\.cpp$")

add_library(longwave STATIC
  ${operator_sources}
  src/runtime/checks.cpp
  src/runtime/elements.cpp
  src/runtime/host_copy.cpp
  src/runtime/sequence_checks.cpp
  src/runtime/settings.cpp)
add_library(longwave::longwave ALIAS longwave)

target_compile_features(longwave PUBLIC cxx_std_20)
target_compile_definitions(longwave PRIVATE LONGWAVE_CUDA=$<BOOL:${LONGWAVE_CUDA}>)
target_include_directories(longwave
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE src)
target_link_libraries(longwave PRIVATE OpenMP::OpenMP_CXX)
