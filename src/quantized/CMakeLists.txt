longwave_host_sources(checks.cpp cpu.cpp)
