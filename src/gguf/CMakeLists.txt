basalt_library(gguf
  SOURCES files.cpp layout.cpp metadata.cpp model.cpp parser.cpp writer.cpp
  PUBLIC basalt_base basalt_formats)
