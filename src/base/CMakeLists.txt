basalt_library(base SOURCES fail.cpp timing.cpp)
