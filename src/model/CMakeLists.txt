basalt_library(model
  SOURCES buffers.cpp checkpoint.cpp draft_file.cpp forward.cpp geometry.cpp loader.cpp ngrams.cpp pages.cpp
          presets.cpp rope.cpp synth.cpp weights.cpp
  PUBLIC basalt_gguf basalt_ops)
