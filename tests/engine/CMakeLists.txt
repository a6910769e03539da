basalt_test(engine
  SOURCES drafting_test.cpp files_test.cpp generate_test.cpp logits_test.cpp long_context_test.cpp
          profile_test.cpp speculation_test.cpp support.cpp
  LINK basalt_engine basalt_backends basalt_model)
