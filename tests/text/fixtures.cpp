#include "text/fixtures.h"

#include "gguf/scratch.h"
#include "text/jinja/json.h"
#include "text/jinja/operators.h"

namespace basalt {

std::string read_text_fixture(const std::string& name) { return contents_of("tests/data/text/" + name); }

jinja::Value read_json_fixture(const std::string& name) {
  return jinja::parse_json(read_text_fixture(name), "the cases");
}

jinja::Value field(const jinja::Value& object, std::string_view name) {
  return jinja::find_item(object, jinja::Value::string(name));
}

Tokens to_tokens(const jinja::Value& list) {
  Tokens tokens;
  for (const jinja::Value& item : list.as_list()) tokens.push_back(static_cast<int32_t>(item.as_integer()));
  return tokens;
}

gguf::Metadata small_vocabulary(std::string_view family) {
  const jinja::Value json = read_json_fixture("vocabulary.json");
  const std::string prefix = "tokenizer.ggml.";
  gguf::Metadata metadata;
  metadata.set(prefix + "model", "gpt2");
  metadata.set(prefix + "pre", family);
  metadata.set(prefix + "token_type", to_tokens(field(json, "token_type")));
  for (const char* key : {"tokens", "merges"}) {
    const jinja::Value list = field(json, key);
    std::vector<std::string> texts;
    for (const jinja::Value& item : list.as_list()) texts.emplace_back(item.as_view());
    metadata.set(prefix + key, texts);
  }
  for (const char* key : {"bos_token_id", "eos_token_id"}) metadata.set(prefix + key, field(json, key).as_integer());
  return metadata;
}

int32_t token_of(const Tokenizer& tokenizer, std::string_view piece) {
  int32_t token = 0;
  while (tokenizer.piece(token) != piece) ++token;
  return token;
}

std::string repeated(std::string_view text, size_t times) {
  std::string result;
  for (size_t i = 0; i < times; ++i) result += text;
  return result;
}

void expect_refusal(std::string_view part, const std::function<void()>& action) {
  EXPECT_THAT(error_of(action), testing::HasSubstr(std::string(part)));
}

}  // namespace basalt
