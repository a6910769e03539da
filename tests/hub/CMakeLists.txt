find_package(httplib CONFIG REQUIRED)

basalt_test(hub
  SOURCES download_test.cpp import_test.cpp mock_hub.cpp
  LINK basalt_hub basalt_engine httplib::httplib anl)
set_source_files_properties(mock_hub.cpp PROPERTIES COMPILE_OPTIONS -O0)
