# common/ and device/ hold headers only.
add_subdirectory(cpu)
add_subdirectory(quantized)
add_subdirectory(runtime)

add_subdirectory(based)
add_subdirectory(comba)
add_subdirectory(conv)
add_subdirectory(frame_cache)
add_subdirectory(norm)
add_subdirectory(video)
