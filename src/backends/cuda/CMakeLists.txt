if(NOT BASALT_CUDA)
  basalt_library(cuda SOURCES absent.cpp validation.cpp PUBLIC basalt_ops)
  return()
endif()

# Machine code for each generation, and PTX that the driver compiles for the others.
set(CMAKE_CUDA_ARCHITECTURES "80;86-real;89-real;90a-real;120-real" CACHE STRING "The GPUs to build for")
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)

basalt_library(cuda
  SOURCES
    backend.cpp device.cpp memory.cpp operations.cpp queue.cpp
    library.cpp validation.cpp read_probe.cu
    attention/flash.cu attention/prompt.cu attention/select_blocks.cu attention/window.cu
    draft.cu expand.cu features.cu ngrams.cu pack.cu route.cu sample.cu
    prompt/convert.cu prompt/delta_rule.cu prompt/experts.cu prompt/project.cu
    prompt/tiled_portable.cu prompt/tiled_tall.cu prompt/tiled_wide.cu prompt/tiling.cpp
    window/delta_rule.cu window/experts.cu window/kernel.cu window/mix.cu window/plan.cu window/project.cu
  # The static runtime looks for the driver only when it is called, so the program also runs without a GPU.
  PUBLIC basalt_ops CUDA::cudart_static)
# As on the host, a fused multiply-add is always written as one.
target_compile_options(basalt_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --expt-relaxed-constexpr --compress-mode=size -Xcompiler=-Wno-narrowing>)
