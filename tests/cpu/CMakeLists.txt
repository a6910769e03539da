basalt_test(cpu SOURCES backend_test.cpp threads_test.cpp LINK basalt_parity basalt_engine basalt_cpu basalt_gguf)
