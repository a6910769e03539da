basalt_library(engine
  SOURCES decoder.cpp draft_policy.cpp engine.cpp lookup.cpp memory_plan.cpp model.cpp profile.cpp programs.cpp
          reply_writer.cpp sampling.cpp sequence.cpp shortlist.cpp
  PRIVATE basalt_backends basalt_model basalt_text)
