#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include <tuple>

#include "base/portable.h"
#include "text/fixtures.h"
#include "text/stream_decoder.h"
#include "text/utf8.h"

namespace basalt {
namespace {

std::string random_bytes(uint64_t seed, size_t size) {
  std::string bytes;
  for (size_t i = 0; i < size; ++i) bytes += static_cast<char>(mix_bits(seed * size + i));
  return bytes;
}

class Family : public testing::TestWithParam<std::string_view> {
 protected:
  const Tokenizer tokenizer_{small_vocabulary(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(Tokenizer, Family, testing::Values("qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2"));

TEST_P(Family, MatchesTheTokenizersLibrary) {
  const jinja::Value cases = read_json_fixture("tokenizer_cases.json");
  ASSERT_FALSE(cases.as_list().empty());
  for (const jinja::Value& item : cases.as_list()) {
    const std::string text(field(item, "text").as_view());
    EXPECT_EQ(tokenizer_.encode(text, {.parse_special = true}), to_tokens(field(field(item, "ids"), GetParam())))
        << text;
  }
}

// Quadratic work on any of these would take many minutes.
TEST_P(Family, EncodesLongRuns) {
  for (const std::string_view unit : {"a", " ", "\n", "7", "!", "<", " \n", "\u0323", "\xFF"}) {
    const std::string text = repeated(unit, 500'000 / unit.size()) + "x";
    EXPECT_TRUE(tokenizer_.decode(tokenizer_.encode(text)) == text) << unit;
  }
}

TEST(Tokenizer, SortsALongRunOfMarks) {
  constexpr size_t kCount = 250'000;
  EXPECT_TRUE(to_nfc("q" + repeated("\u0307\u0323", kCount)) ==
              "q" + repeated("\u0323", kCount) + repeated("\u0307", kCount));
}

TEST(Tokenizer, KeepsBytesThatAreNotUtf8) {
  const Tokenizer plain(small_vocabulary("llama-bpe"));
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const std::string bytes = random_bytes(seed, 64);
    EXPECT_EQ(plain.decode(plain.encode(bytes)), bytes);
  }
  const Tokenizer normalizing(small_vocabulary());
  EXPECT_EQ(normalizing.decode(normalizing.encode("caf\xE9 e\u0301\xF0\x9F")), "caf\xE9 \u00E9\xF0\x9F");
}

TEST(Tokenizer, HandlesBytesThatTheVocabularyLacks) {
  gguf::Metadata metadata;
  metadata.set("tokenizer.ggml.model", "gpt2");
  metadata.set("tokenizer.ggml.pre", "smollm");
  metadata.set("tokenizer.ggml.tokens", std::vector<std::string>{"!", "!!", "\u00EF", "\u00BF", "\u00BD"});
  metadata.set("tokenizer.ggml.token_type", Tokens(5, 1));
  metadata.set("tokenizer.ggml.merges", std::vector<std::string>{"! !"});
  const Tokenizer tokenizer(metadata);
  EXPECT_EQ(tokenizer.encode("!\x04!"), Tokens{1});
  EXPECT_EQ(tokenizer.encode("\x04"), Tokens{});
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("!\xFF")), "!\uFFFD");
}

TEST(Tokenizer, KeepsMarkersAsTextUnlessAsked) {
  const Tokenizer tokenizer(small_vocabulary());
  for (const std::string_view marker : {"<|im_end|>", "</think>"}) {
    EXPECT_EQ(tokenizer.encode(marker, {.parse_special = true}), Tokens{token_of(tokenizer, marker)});
    EXPECT_GT(tokenizer.encode(marker).size(), 1);
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(marker)), marker);
  }
  EXPECT_EQ(tokenizer.encode("gneiss"), Tokens{token_of(tokenizer, "gneiss")});
  EXPECT_GT(tokenizer.encode("[PAD]", {.parse_special = true}).size(), 1);
}

TEST(Tokenizer, AddsOneBosWhereTheModelWantsIt) {
  gguf::Metadata metadata = small_vocabulary("llama-bpe");
  const Tokenizer llama(metadata);
  const int32_t a = token_of(llama, "a");
  const Tokens with_bos{token_of(llama, "<|endoftext|>"), a};
  EXPECT_EQ(llama.encode("a"), Tokens{a});
  EXPECT_EQ(llama.encode("a", {.add_bos = true}), with_bos);
  EXPECT_EQ(llama.encode("<|endoftext|>a", {.add_bos = true, .parse_special = true}), with_bos);
  EXPECT_EQ(Tokenizer(small_vocabulary("qwen2")).encode("a", {.add_bos = true}), Tokens{a});
  metadata.set("tokenizer.ggml.add_bos_token", false);
  EXPECT_EQ(Tokenizer(metadata).encode("a", {.add_bos = true}), Tokens{a});
}

TEST(Tokenizer, StopsAtTheEndOfATurnOrOfTheText) {
  const Tokenizer tokenizer(small_vocabulary());
  std::vector<std::string_view> stops;
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    if (tokenizer.is_stop(token)) stops.push_back(tokenizer.piece(token));
  }
  EXPECT_EQ(stops, (std::vector<std::string_view>{"<|endoftext|>", "<|im_end|>"}));
}

TEST(Tokenizer, RefusesWhatItCannotDo) {
  const auto expect_refused = [](const std::string& key, const auto& value, std::string_view part) {
    gguf::Metadata metadata = small_vocabulary();
    metadata.set("tokenizer.ggml." + key, value);
    expect_refusal(part, [&] { const Tokenizer tokenizer(metadata); });
  };
  expect_refused("model", "llama", "SentencePiece");
  expect_refused("pre", "tekken", "pre-tokenizer 'tekken'");
  expect_refused("token_type", Tokens{1}, "1 token types");
  expect_refused("merges", std::vector<std::string>{"ab"}, "not a pair");
  expect_refused("merges", std::vector<std::string>{"Z Q"}, "not in the vocabulary");
  expect_refused("eos_token_id", 99'999, "eos_token_id is 99999");
  const Tokenizer tokenizer(small_vocabulary());
  expect_refusal("outside the vocabulary", [&] { std::ignore = tokenizer.piece(tokenizer.size()); });
  expect_refusal("outside the vocabulary", [&] { std::ignore = tokenizer.piece(-1); });
}

class Stream : public testing::Test {
 protected:
  using Events = std::vector<std::string>;

  // The text of each token, then that of the end.
  Events events(const Tokens& tokens) {
    Events texts;
    for (const int32_t token : tokens) texts.push_back(decoder_.push(token));
    texts.push_back(decoder_.finish());
    return texts;
  }

  std::string whole(const Tokens& tokens) {
    std::string text;
    for (const std::string& event : events(tokens)) {
      EXPECT_EQ(valid_prefix_size(event), event.size());
      text += event;
    }
    return text;
  }

  [[nodiscard]] Tokens byte_tokens(std::string_view bytes) const {
    Tokens tokens;
    for (const char& byte : bytes) tokens.push_back(token_of(tokenizer_, {&byte, 1}));
    return tokens;
  }

  const Tokenizer tokenizer_{small_vocabulary("gpt-2")};
  StreamDecoder decoder_{tokenizer_};
};

TEST_F(Stream, HoldsACharacterUntilItIsWhole) {
  EXPECT_EQ(events(byte_tokens("\U0001F30Ba\U00020BB7")),
            (Events{"", "", "", "\U0001F30B", "a", "", "", "", "\U00020BB7", ""}));
}

TEST_F(Stream, MarksAReplyThatEndsInsideACharacter) {
  EXPECT_EQ(events(byte_tokens("a\xF0\x9F\x8C")), (Events{"a", "", "", "", "\uFFFD"}));
  EXPECT_EQ(events(byte_tokens("b")), (Events{"b", ""}));
}

TEST_F(Stream, ReplacesOnlyTheBytesThatCanNeverFormACharacter) {
  EXPECT_EQ(events(byte_tokens("a\xA3z")), (Events{"a", "\uFFFD", "z", ""}));
  EXPECT_EQ(whole(byte_tokens("\xE7\x8E\u7384")), "\uFFFD\u7384");
  // An overlong form, a surrogate, and a code past U+10FFFF.
  EXPECT_EQ(whole(byte_tokens("\xE0\x80\xAF|\xED\xA0\x80|\xF4\x90")),
            "\uFFFD\uFFFD\uFFFD|\uFFFD\uFFFD\uFFFD|\uFFFD\uFFFD");
}

TEST_F(Stream, ShowsMarkersButNotControlTokens) {
  Tokens tokens = tokenizer_.encode("<think>a</think><|im_end|>", {.parse_special = true});
  tokens.push_back(token_of(tokenizer_, "[PAD]"));
  EXPECT_EQ(whole(tokens), "<think>a</think>");
}

TEST_F(Stream, GivesTheSameTextWhereverTokensCutIt) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Tokens tokens;
    for (uint64_t i = 0; i < 20; ++i) tokens.push_back(static_cast<int32_t>(mix_bits(seed * 20 + i) % 1000));
    EXPECT_EQ(whole(tokens), whole(byte_tokens(tokenizer_.decode(tokens))));
  }
}

}  // namespace
}  // namespace basalt
