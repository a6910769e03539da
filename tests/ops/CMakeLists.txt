# The suites are an object library, so that a back end's own tests can run them again with other settings forced.
add_library(
  basalt_parity OBJECT
  attention_test.cpp compare.cpp exact.cpp parity.cpp products_test.cpp recurrent_test.cpp rig.cpp sample_test.cpp)
target_include_directories(basalt_parity PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(basalt_parity PRIVATE -O1)
target_link_libraries(basalt_parity PUBLIC basalt_backends GTest::gtest)

basalt_test(ops SOURCES devices.cpp rig_test.cpp LINK basalt_parity)
