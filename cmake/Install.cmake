# The CMake package, for find_package(longwave). Its install component is "core".

include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME core)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/longwave)

configure_package_config_file(cmake/longwave-config.cmake.in longwave-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(longwave-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS longwave EXPORT longwave-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/longwave TYPE INCLUDE)
install(EXPORT longwave-targets NAMESPACE longwave:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/longwave-config.cmake
              ${PROJECT_BINARY_DIR}/longwave-config-version.cmake
        DESTINATION ${package_dir})
