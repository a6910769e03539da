cmake_minimum_required(VERSION 3.28)
project(basalt VERSION 0.1.0 LANGUAGES CXX)

find_program(BASALT_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CMAKE_SYSTEM_PATH NO_CACHE)
string(COMPARE NOTEQUAL "${BASALT_NVCC}" BASALT_NVCC-NOTFOUND has_nvcc)

option(BASALT_CUDA "Build the CUDA back end" ${has_nvcc})
option(BASALT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

include(cmake/targets.cmake)

if(BASALT_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
endif()

# Each folder uses only those before it.
foreach(folder src/base src/formats src/gguf src/ops src/backends src/model src/text src/engine src/hub apps)
  add_subdirectory(${folder})
endforeach()
if(BASALT_TESTS)
  foreach(folder formats gguf ops cpu cuda model text engine hub apps)
    add_subdirectory(tests/${folder})
  endforeach()
  add_subdirectory(examples)
endif()
