if(BASALT_CUDA)
  basalt_test(cuda SOURCES configurations.cpp LINK basalt_parity basalt_cuda)
endif()
