find_package(PCRE2 CONFIG REQUIRED COMPONENTS 8BIT)
find_package(utf8proc CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

basalt_library(text
  SOURCES chat_template.cpp marked_text.cpp merges.cpp pre_tokenizer.cpp stream_decoder.cpp tokenizer.cpp utf8.cpp
          vocabulary.cpp
          jinja/builtins.cpp jinja/expression_parser.cpp jinja/filters.cpp jinja/json.cpp jinja/lexer.cpp
          jinja/limits.cpp jinja/methods.cpp jinja/operators.cpp jinja/parser.cpp jinja/predicates.cpp jinja/print.cpp
          jinja/strings.cpp jinja/template.cpp jinja/value.cpp
  PUBLIC basalt_base basalt_gguf
  PRIVATE PCRE2::8BIT utf8proc::utf8proc nlohmann_json::nlohmann_json)
target_compile_definitions(basalt_text PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
