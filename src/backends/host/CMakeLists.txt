basalt_library(host SOURCES host_backend.cpp PUBLIC basalt_ops)
