basalt_library(ops
  SOURCES arithmetic.cpp attention.cpp delta_rule.cpp feed_forward.cpp linear.cpp plain.cpp sample.cpp streams.cpp
  PUBLIC basalt_formats)
