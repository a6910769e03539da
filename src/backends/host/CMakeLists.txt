basalt_library(host SOURCES host_backend.cpp limits.cpp pages.cpp PUBLIC basalt_ops)
