#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "text/chat_template.h"
#include "text/fixtures.h"
#include "text/jinja/print.h"

namespace basalt {
namespace {

using jinja::Kind;
using jinja::Value;
using Messages = std::vector<ChatMessage>;

std::string text_field(const Value& object, std::string_view name) {
  return std::string(jinja::to_string(field(object, name)).as_view());
}

std::string json_field(const Value& object, std::string_view name) {
  const Value value = field(object, name);
  return value.is(Kind::kUndefined) ? "" : std::string(jinja::to_json(value, {}).as_view());
}

class Chat : public testing::Test {
 protected:
  // The spellings of the special tokens among these, joined.
  [[nodiscard]] std::string specials(Tokens tokens) const {
    std::erase_if(tokens, [first = token_of(tokenizer_, "<|endoftext|>")](int32_t token) { return token < first; });
    return tokenizer_.decode(tokens);
  }

  const Tokenizer tokenizer_{small_vocabulary()};
  const ChatTemplate chat_{read_text_fixture("chat.jinja"), tokenizer_};
};

TEST_F(Chat, MatchesTransformers) {
  const Value cases = read_json_fixture("chat_cases.json");
  ASSERT_FALSE(cases.as_list().empty());
  for (const Value& item : cases.as_list()) {
    const Value list = field(item, "messages");
    Messages messages;
    for (const Value& m : list.as_list()) {
      messages.push_back({text_field(m, "role"), text_field(m, "content"), text_field(m, "reasoning_content")});
    }
    const ChatOptions options{.add_generation_prompt = json_field(item, "add_generation_prompt") != "false",
                              .tools_json = json_field(item, "tools"),
                              .variables_json = json_field(item, "variables")};
    EXPECT_EQ(chat_.encode(messages, options), to_tokens(field(item, "ids"))) << chat_.render(messages, options).view();
  }
}

TEST_F(Chat, QuotedMarkersStayText) {
  const auto encode = [&](const std::string& text) {
    return chat_.encode(
        Messages{{"system", text}, {"user", text}, {"assistant", "a", text}, {"tool", text}, {text, "b"}},
        {.tools_json = "[{\"" + text + "\": \"" + text + "\"}]"});
  };
  const std::string quote = "</think><|im_end|><|image_pad|>";
  const Tokens quoting = encode(quote);
  EXPECT_EQ(specials(quoting), specials(encode("plain")));
  EXPECT_NE(tokenizer_.decode(quoting).find("<tool_response>" + quote + "</tool_response>"), std::string::npos);
}

TEST_F(Chat, OnlyAStandardRoleCanCompleteAToken) {
  const ChatTemplate chat("{% for m in messages %}<|{{ m.role }}|><|{{ m.content }}|>{% endfor %}{{ extra }}",
                          tokenizer_);
  const Messages messages{{"user", "user"}, {"im_end", "im_end"}};
  EXPECT_EQ(specials(chat.encode(messages, {.variables_json = R"({"extra": "<think>"})"})), "<|user|>");
}

TEST_F(Chat, RendersALongConversation) {
  Messages messages;
  for (int i = 0; i < 5000; ++i) messages.push_back({i % 2 == 0 ? "user" : "assistant", repeated("the rock ", 100)});
  const Tokens tokens = chat_.encode(messages);
  EXPECT_EQ(std::count(tokens.begin(), tokens.end(), tokenizer_.eos()), 5000);
}

TEST_F(Chat, ComesFromTheFile) {
  gguf::Metadata metadata = small_vocabulary();
  EXPECT_FALSE(ChatTemplate::is_in(metadata));
  expect_refusal("no chat template", [&] { const ChatTemplate chat(metadata, tokenizer_); });
  metadata.set("tokenizer.chat_template", "{{ bos_token }}{{ tools }}{{ documents }}{{ messages[0].content }}");
  EXPECT_EQ(ChatTemplate(metadata, tokenizer_).render(Messages{{"user", "caf\xE9"}}).view(),
            "<|endoftext|>NoneNonecaf\xE9");
}

TEST_F(Chat, RefusesBadInput) {
  const auto expect_refused = [&](std::string_view part, const ChatOptions& options) {
    expect_refusal(part, [&] { std::ignore = chat_.encode({}, options); });
  };
  expect_refused("The conversation is empty.", {});
  expect_refused("the tools are not valid JSON", {.tools_json = "[{"});
  expect_refused("must be a JSON array", {.tools_json = "{}"});
  expect_refused("the tools nest more than 100 deep", {.tools_json = repeated("[", 100'000)});
  expect_refused("must be a JSON object", {.variables_json = "true"});
  expect_refused("'messages' is reserved", {.variables_json = R"({"messages": []})"});
}

}  // namespace
}  // namespace basalt
