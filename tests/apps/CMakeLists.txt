find_package(nlohmann_json CONFIG REQUIRED)

basalt_test(apps SOURCES commands_test.cpp process.cpp run_test.cpp LINK basalt_gguf nlohmann_json::nlohmann_json)
add_dependencies(apps_test basalt)
