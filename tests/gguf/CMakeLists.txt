basalt_test(gguf SOURCES gguf_test.cpp LINK basalt_gguf)
