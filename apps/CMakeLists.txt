find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

add_executable(
  basalt
  main.cpp command_line.cpp console.cpp line_editor.cpp options.cpp text_input.cpp
  bench/kernel_names.cpp bench/limit.cpp bench/random_operands.cpp bench/report.cpp bench/tuner.cpp
  commands/bench_kernels.cpp commands/bench_model.cpp commands/convert.cpp commands/inspect.cpp commands/logits.cpp
  commands/perplexity.cpp commands/run.cpp commands/synth.cpp commands/tokenize.cpp)
set_target_properties(basalt PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS BASALT_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and optimizing these two headers is most of the folder's build time.
set_source_files_properties(command_line.cpp bench/report.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(basalt PRIVATE .)
target_link_libraries(
  basalt PRIVATE basalt_backends basalt_cpu basalt_engine basalt_gguf basalt_host basalt_hub basalt_text
                 CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::libedit)
if(BASALT_CUDA)
  target_sources(basalt PRIVATE bench/gpu.cpp)
  target_link_libraries(basalt PRIVATE basalt_cuda)
else()
  target_sources(basalt PRIVATE bench/gpu_absent.cpp)
endif()
