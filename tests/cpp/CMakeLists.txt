include(FetchContent)
include(GoogleTest)

set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.17.0
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(longwave_tests
  based_groups_test.cpp
  based_test.cpp
  clip_plan_test.cpp
  comba_plan_test.cpp
  comba_test.cpp
  context_test.cpp
  float16_test.cpp
  frame_cache_test.cpp
  gated_rms_norm_test.cpp
  settings_test.cpp
  short_conv_test.cpp
  video_schedule_test.cpp
  video_test.cpp
  views_test.cpp)
# The tests run no faster with more, and take longer to compile.
target_compile_options(longwave_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_definitions(longwave_tests PRIVATE LONGWAVE_CUDA=$<BOOL:${LONGWAVE_CUDA}>)
target_include_directories(longwave_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(longwave_tests PRIVATE
  longwave::longwave GTest::gmock_main $<$<BOOL:${LONGWAVE_CUDA}>:CUDA::cudart_static>)
gtest_discover_tests(longwave_tests DISCOVERY_MODE PRE_TEST)
