# The two kinds of target that the folders declare, and the settings that they share.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_library(basalt_settings INTERFACE)
target_include_directories(basalt_settings INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# Contraction is off because results are specified to the bit: a fused multiply-add is always written as one.
target_compile_options(basalt_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -ffp-contract=off>)

# basalt_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) declares the static library basalt_NAME.
function(basalt_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(basalt_${name} STATIC ${arg_SOURCES})
  target_link_libraries(basalt_${name} PUBLIC basalt_settings ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# basalt_test(NAME SOURCES ... LINK ...) declares the GoogleTest program tests/NAME_test in the build folder.
function(basalt_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(${name}_test ${arg_SOURCES})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE -O1)
  target_link_libraries(${name}_test PRIVATE ${arg_LINK} GTest::gmock GTest::gtest_main)
  # Tests find their files under tests/data, relative to the working directory, so that a carried build runs too.
  # CTest knows each by name, so that it lists those that skip for want of a GPU.
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} NO_PRETTY_VALUES
                       DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()
