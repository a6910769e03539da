basalt_test(formats SOURCES formats_test.cpp LINK basalt_gguf basalt_ops)
