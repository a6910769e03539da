basalt_test(text SOURCES chat_test.cpp fixtures.cpp jinja_test.cpp tokenizer_test.cpp LINK basalt_text)
