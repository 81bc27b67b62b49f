cmake_minimum_required(VERSION 3.24)
project(longwave_example LANGUAGES CXX)

find_package(longwave REQUIRED)

add_executable(running_mean running_mean.cpp)
target_link_libraries(running_mean PRIVATE longwave::longwave)
