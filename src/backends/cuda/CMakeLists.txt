basalt_library(cuda SOURCES absent.cpp PUBLIC basalt_ops)
