add_subdirectory(host)
add_subdirectory(cpu)
add_subdirectory(cuda)

basalt_library(backends SOURCES reference/reference_backend.cpp PUBLIC basalt_ops PRIVATE basalt_host basalt_cpu basalt_cuda)
