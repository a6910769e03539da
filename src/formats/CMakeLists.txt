basalt_library(formats SOURCES codebooks.cpp encode.cpp tensor.cpp PUBLIC basalt_base)
