find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(Threads REQUIRED)

basalt_library(hub
  SOURCES cache.cpp digest.cpp http.cpp hub.cpp json.cpp partial_blob.cpp remote.cpp selection.cpp settings.cpp
          strings.cpp
          import/checkpoint.cpp import/config.cpp import/convert.cpp import/layout.cpp
          import/lazy_tensor.cpp import/tokenizer.cpp
  PUBLIC basalt_gguf
  PRIVATE basalt_model basalt_text nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto Threads::Threads)
