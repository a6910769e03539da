basalt_library(formats SOURCES codebooks.cpp tensor.cpp PUBLIC basalt_base)
