longwave_host_sources(elements.cpp)
