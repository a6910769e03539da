file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/pending.cpp.in "#include \"backends/backends.h\"\n#include \"base/fail.h\"\nstd::unique_ptr<basalt::Backend> basalt::make_cpu_backend(int) { fail(\"the CPU back end is not written yet\"); }\n")
configure_file(${CMAKE_CURRENT_BINARY_DIR}/pending.cpp.in pending.cpp COPYONLY)
basalt_library(cpu SOURCES ${CMAKE_CURRENT_BINARY_DIR}/pending.cpp PUBLIC basalt_host)
