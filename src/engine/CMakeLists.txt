basalt_library(engine
  SOURCES engine.cpp memory_plan.cpp model.cpp profile.cpp sampling.cpp sequence.cpp
  PRIVATE basalt_backends basalt_model basalt_text)
