basalt_library(ops
  SOURCES arithmetic.cpp attention.cpp backend.cpp delta_rule.cpp draft.cpp feed_forward.cpp linear.cpp plain.cpp
          sample.cpp streams.cpp
  PUBLIC basalt_formats)
