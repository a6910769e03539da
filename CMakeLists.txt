cmake_minimum_required(VERSION 3.28)
project(basalt VERSION 0.1.0 LANGUAGES CXX)

find_program(BASALT_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CMAKE_SYSTEM_PATH NO_CACHE)
string(COMPARE NOTEQUAL "${BASALT_NVCC}" BASALT_NVCC-NOTFOUND has_nvcc)

option(BASALT_CUDA "Build the CUDA back end" ${has_nvcc})
option(BASALT_COMMAND "Build the basalt command, with its downloads and imports" ON)
option(BASALT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

include(cmake/targets.cmake)

if(BASALT_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
endif()

# Each folder uses only those before it.
set(folders src/base src/formats src/gguf src/ops src/backends src/model src/text src/engine)
set(test_folders formats gguf ops cpu cuda model text engine)
if(BASALT_COMMAND)
  list(APPEND folders src/hub apps)
  list(APPEND test_folders hub apps)
endif()

foreach(folder ${folders})
  add_subdirectory(${folder})
endforeach()
if(BASALT_TESTS)
  foreach(folder ${test_folders})
    add_subdirectory(tests/${folder})
  endforeach()
  add_subdirectory(examples)
endif()
