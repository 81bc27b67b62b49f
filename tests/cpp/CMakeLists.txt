include(FetchContent)
include(GoogleTest)

set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.17.0
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(longwave_tests ${sources})
target_compile_definitions(longwave_tests PRIVATE LONGWAVE_CUDA=$<BOOL:${LONGWAVE_CUDA}>)
target_include_directories(longwave_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(longwave_tests PRIVATE
  longwave::longwave GTest::gmock_main $<$<BOOL:${LONGWAVE_CUDA}>:CUDA::cudart_static>)
gtest_discover_tests(longwave_tests DISCOVERY_MODE PRE_TEST)
