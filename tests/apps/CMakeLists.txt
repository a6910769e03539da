find_package(nlohmann_json CONFIG REQUIRED)

basalt_test(apps SOURCES commands_test.cpp process.cpp run_test.cpp LINK basalt_gguf nlohmann_json::nlohmann_json)
target_sources(apps_test PRIVATE tuner_test.cpp ${PROJECT_SOURCE_DIR}/apps/bench/tuner.cpp)
target_include_directories(apps_test PRIVATE ${PROJECT_SOURCE_DIR}/apps)
add_dependencies(apps_test basalt)
