# Sets `result` to the folder of an installed Python package, without importing it.
function(python_package_dir result package)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(*find_spec('${package}').submodule_search_locations)"
    OUTPUT_VARIABLE dir
    OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE failed
    ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks the package ${package}: install the build "
                        "requirements that pyproject.toml lists.")
  endif()
  set(${result} ${dir} PARENT_SCOPE)
endfunction()
