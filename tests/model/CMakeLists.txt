basalt_test(model SOURCES model_test.cpp LINK basalt_model basalt_backends)
