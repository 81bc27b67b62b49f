# The library target. The folders of src/ add its sources.

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(longwave STATIC)
add_library(longwave::longwave ALIAS longwave)

target_compile_features(longwave PUBLIC cxx_std_20)
target_compile_definitions(longwave PRIVATE LONGWAVE_CUDA=$<BOOL:${LONGWAVE_CUDA}>)
target_include_directories(longwave
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE src)
target_link_libraries(longwave PRIVATE OpenMP::OpenMP_CXX)
