#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <stdexcept>

#include "engine/support.h"
#include "model/synth.h"

namespace basalt::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr Sampling kGreedy{.temperature = 0};

// For each token, the logits of those that may follow it. All others have the logit 0.
using Bigrams = std::map<int32_t, std::map<int32_t, float>>;

// A model with the goldens' tokenizer, whose one layer adds nothing, and whose embedding gives each token of `bigrams`
// a dimension of its own.
Model bigram_model(const Bigrams& bigrams) {
  constexpr int64_t kWidth = 32;
  const gguf::Model golden = gguf::Model::open(golden_path("qwen3"));
  const int64_t vocabulary_size = golden.tensor("token_embd.weight").view.rows;
  model::Recipe recipe{golden.metadata(), {}};
  for (const char* key : {"block_count", "attention.head_count", "attention.head_count_kv"}) {
    recipe.metadata.set(std::string("qwen3.") + key, 1);
  }
  recipe.metadata.set("qwen3.embedding_length", kWidth);
  recipe.metadata.set("qwen3.feed_forward_length", kWidth);
  recipe.metadata.set("qwen3.vocab_size", vocabulary_size);

  EditedModel edited(model::synthesize(recipe));
  edited.fill("blk.0.attn_output.weight", 0);
  edited.fill("blk.0.ffn_down.weight", 0);
  edited.fill("output_norm.weight", 1 / std::sqrt(float{kWidth}));
  std::vector<float> embedding(kWidth * vocabulary_size);
  std::vector<float> head = embedding;
  size_t dimension = 0;
  for (const auto& [token, followers] : bigrams) {
    embedding[token * kWidth + dimension] = 100;
    for (const auto& [follower, logit] : followers) head[follower * kWidth + dimension] = logit;
    ++dimension;
  }
  edited.put("token_embd.weight", {kWidth, vocabulary_size}, embedding);
  edited.put("output.weight", {kWidth, vocabulary_size}, head);
  return edited.open();
}

// A model that answers the prompt "?" with these bytes, all different, a token for each, and then ends its turn.
Model scripted_model(std::string_view bytes) {
  const Model source = Model::open(golden_path("qwen3"));
  Tokens script = source.tokenize("?");
  for (const char& byte : bytes) script.push_back(source.tokenize({&byte, 1}).at(0));
  script.push_back(source.tokenize("<|im_end|>", true).at(0));
  Bigrams bigrams;
  for (size_t i = 1; i < script.size(); ++i) bigrams[script[i - 1]][script[i]] = 50;
  return bigram_model(bigrams);
}

class Generate : public DeviceTest {
 protected:
  // The pieces of text that the callback gets.
  static std::vector<std::string> stream(std::string_view script, std::optional<int> max_tokens = {}) {
    const Model model = scripted_model(script);
    std::vector<std::string> pieces;
    const auto collect = [&](int32_t /*token*/, std::string_view text) { pieces.emplace_back(text); };
    const Reply reply = load(model).generate(model.tokenize("?"), {.max_tokens = max_tokens, .on_token = collect});
    EXPECT_EQ(reply.text, std::accumulate(pieces.begin(), pieces.end(), std::string()));
    EXPECT_EQ(reply.finish_reason, max_tokens ? FinishReason::kMaxTokens : FinishReason::kStop);
    return pieces;
  }

  static Reply greedy(Engine& engine, const Tokens& prompt, int max_tokens = 4) {
    return engine.generate(prompt, {.max_tokens = max_tokens, .sampling = kGreedy, .ignore_stop = true});
  }
};

TEST_P(Generate, StreamsWholeCharacters) {
  EXPECT_THAT(stream("a🦀龘b"), ElementsAre("a", "", "", "", "🦀", "", "", "龘", "b"));
  EXPECT_THAT(stream("a🦀", 3), ElementsAre("a", "", "", "\uFFFD"));
  EXPECT_THAT(stream("x\xA3y"), ElementsAre("x", "\uFFFD", "y"));
}

TEST_P(Generate, SaysWhyItEnded) {
  const Model model = scripted_model("abcdef");
  const Tokens prompt = model.tokenize("?");
  Engine engine = load(model);
  const auto outcome = [&](Engine& used, const GenerateOptions& options) {
    const Reply reply = used.generate(prompt, options);
    return std::pair(reply.text, reply.finish_reason);
  };
  EXPECT_THAT(outcome(engine, {}), testing::Pair("abcdef", FinishReason::kStop));
  EXPECT_THAT(outcome(engine, {.max_tokens = 0}), testing::Pair("", FinishReason::kMaxTokens));
  EXPECT_EQ(engine.generate(prompt, {.max_tokens = 9, .ignore_stop = true}).tokens.size(), 9);
  Engine small = load(model, 3);
  EXPECT_THAT(outcome(small, {.max_tokens = 32000}), testing::Pair("abc", FinishReason::kContextFull));

  std::atomic<bool> cancel = false;
  const auto cancel_at_b = [&](int32_t /*token*/, std::string_view text) { cancel = text == "b"; };
  EXPECT_THAT(outcome(engine, {.cancel = &cancel, .on_token = cancel_at_b}),
              testing::Pair("ab", FinishReason::kCancelled));
  EXPECT_THAT(outcome(engine, {.cancel = &cancel}), testing::Pair("", FinishReason::kCancelled));

  EXPECT_THROW(outcome(engine, {.on_token = [](int32_t, std::string_view) { throw std::logic_error("closed"); }}),
               std::logic_error);
  EXPECT_THAT(outcome(engine, {}), testing::Pair("abcdef", FinishReason::kStop));
}

TEST_P(Generate, StopStringsEndTheTextAndAreNeverStreamed) {
  const Model model = scripted_model("abécd");
  Engine engine = load(model);
  const auto pieces_before = [&](std::vector<std::string> stops, std::optional<int> max_tokens = {}) {
    std::vector<std::string> pieces;
    const auto collect = [&](int32_t /*token*/, std::string_view text) { pieces.emplace_back(text); };
    const Reply reply = engine.generate(
        model.tokenize("?"), {.max_tokens = max_tokens, .on_token = collect, .stop_strings = std::move(stops)});
    EXPECT_EQ(reply.text, std::accumulate(pieces.begin(), pieces.end(), std::string()));
    return pieces;
  };
  EXPECT_THAT(pieces_before({"c", "béc"}), ElementsAre("a", "", "", "", ""));
  EXPECT_THAT(pieces_before({"béx", "dx"}), ElementsAre("a", "", "", "", "béc", "", "d"));
  EXPECT_THAT(pieces_before({"abc"}, 2), ElementsAre("", "", "ab"));
  EXPECT_THAT(error_of([&] { pieces_before({""}); }), HasSubstr("stop string"));
}

TEST_P(Generate, DrawsFromTheFilteredSoftmax) {
  constexpr int kDraws = 3000;
  // Whichever of four tokens came last, the next has these chances.
  const std::vector<double> chances = {0.5, 0.25, 0.15, 0.1};
  Bigrams bigrams;
  for (int token = 0; token < 4; ++token) {
    for (int next = 0; next < 4; ++next) bigrams[token][next] = static_cast<float>(std::log(chances[next]) + 16);
  }
  constexpr int kDrawsPerReply = 15;
  Engine engine = load(bigram_model(bigrams));
  const auto expect_shares = [&](Sampling sampling, std::vector<double> weights) {
    std::vector<int> counts(weights.size());
    for (int seed = 0; seed < kDraws / kDrawsPerReply; ++seed) {
      sampling.seed = seed;
      const GenerateOptions options{.max_tokens = kDrawsPerReply, .sampling = sampling, .ignore_stop = true};
      for (const int32_t token : engine.generate(Tokens{0}, options).tokens) ++counts.at(token);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (size_t token = 0; token < weights.size(); ++token) {
      const double share = weights[token] / total;
      EXPECT_NEAR(counts[token], kDraws * share, 4 * std::sqrt(kDraws * share * (1 - share))) << token;
    }
  };
  expect_shares({.temperature = 1, .top_k = 0, .top_p = 0.85F}, {0.5, 0.25, 0.15, 0});
  expect_shares({.temperature = 0.5F, .top_k = 2, .top_p = 1}, {0.25, 0.0625, 0, 0});
  expect_shares({.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0.1F}, chances);

  // The penalties count the reply's tokens, and start anew with each reply.
  const GenerateOptions penalized{.max_tokens = 5, .sampling = Sampling{.temperature = 0, .presence_penalty = 5}};
  for (int i = 0; i < 2; ++i) EXPECT_THAT(engine.generate(Tokens{0}, penalized).tokens, ElementsAre(0, 1, 2, 3, 0));
}

TEST_P(Generate, OneSeedGivesOneText) {
  Engine engine = load(Model::open(golden_path("qwen4exp")));
  const auto reply = [&](std::optional<uint64_t> seed) {
    const Sampling sampling{.temperature = 3, .seed = seed};
    return engine.generate(golden_tokens("qwen4exp", 10), {12, sampling, true}).tokens;
  };
  EXPECT_EQ(reply(7), reply(7));
  EXPECT_NE(reply(7), reply(8));
  EXPECT_NE(reply({}), reply({}));
}

TEST_P(Generate, GreedyTokensAreThoseOfTheLogits) {
  const Model model = Model::open(golden_path("qwen4exp"));
  Engine engine = load(model);
  const auto best_after = [&](const Tokens& tokens, int window) {
    const std::vector<float> logits = logits_of(engine, tokens, {window, static_cast<int>(tokens.size()) - 1});
    return std::ranges::max_element(logits) - logits.begin();
  };
  Tokens tokens = golden_tokens("qwen4exp", 5);
  for (const int32_t token : greedy(engine, tokens).tokens) {
    EXPECT_EQ(token, best_after(tokens, 1));
    tokens.push_back(token);
  }
  tokens = golden_tokens("qwen4exp", 30);
  const int32_t after_chunk = greedy(engine, tokens, 1).tokens.at(0);
  EXPECT_EQ(after_chunk, best_after(tokens, 0));
}

// The prompts are short enough to be decoded, so a resumed run has the bits of a cold one.
TEST_P(Generate, ResumesWhereTheStateAllows) {
  for (const std::string architecture : {"qwen3", "qwen35", "qwen4exp"}) {
    SCOPED_TRACE(architecture);
    const bool can_rewind = architecture == "qwen3";
    const Model model = Model::open(golden_path(architecture));
    Engine engine = load(model);
    const auto expect_cached = [&](const Tokens& prompt, int num_cached) {
      const Reply reply = greedy(engine, prompt, 3);
      Engine cold = load(model);
      EXPECT_EQ(reply.tokens, greedy(cold, prompt, 3).tokens);
      EXPECT_EQ(reply.num_cached_tokens, num_cached);
      EXPECT_EQ(reply.num_prompt_tokens, std::ssize(prompt) - num_cached);
      return reply.tokens;
    };
    Tokens prompt = golden_tokens(architecture, 3);
    for (const int32_t token : expect_cached(prompt, 0)) prompt.push_back(token);
    prompt.insert(prompt.end(), {40, 41});
    expect_cached(prompt, 5);
    expect_cached(prompt, can_rewind ? 7 : 0);
    prompt[4] ^= 1;
    expect_cached(prompt, can_rewind ? 4 : 0);
    engine.reset();
    expect_cached(prompt, 0);
  }
}

TEST_P(Generate, NaNLogitsAreAnErrorThatLeavesNoTrace) {
  for (const std::string architecture : {"qwen3", "qwen4exp"}) {
    EditedModel edited(architecture);
    const TensorView table = edited.file().tensor("token_embd.weight").view;
    std::vector<float> embedding(table.columns * table.rows);
    decode(table.type, table.data, embedding);
    if (edited.file().find("output.weight") == nullptr)
      edited.put("output.weight", {table.columns, table.rows}, embedding);
    embedding[9 * table.columns] = NAN;
    edited.put("token_embd.weight", {table.columns, table.rows}, embedding);
    Engine engine = load(edited.open());

    const Tokens expected = greedy(engine, {1, 2}, 1).tokens;
    EXPECT_THAT(error_of([&] { greedy(engine, {1, 2, 9, 3}); }), HasSubstr("position 3 are NaN"));
    EXPECT_THAT(error_of([&] { logits_of(engine, Tokens{1, 2, 9, 3}, {1}); }), HasSubstr("position 2 are NaN"));
    EXPECT_EQ(greedy(engine, {1, 2}, 1).tokens, expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, Generate, DeviceTest::all_devices(), DeviceTest::device_name);

TEST(Requests, BadOnesAreNamed) {
  const Model model = Model::open(golden_path("llama"));
  Engine engine(model, {.device = Device::kReference, .context = 4});
  const auto refusal = [&](const Tokens& prompt, const GenerateOptions& options = {}) {
    return error_of([&] { engine.generate(prompt, options); });
  };
  EXPECT_EQ(refusal({}), "the prompt is empty");
  EXPECT_EQ(refusal({1, 2, 3, 4, 5}), "the prompt has 5 tokens, but the context holds 4");
  EXPECT_EQ(refusal({1, 2, 3, 4}), "no error");
  EXPECT_THAT(refusal({-1}), HasSubstr("outside the model's vocabulary"));
  EXPECT_THAT(refusal({model.info().vocabulary_size}), HasSubstr("outside the model's vocabulary"));
  EXPECT_THAT(refusal({1}, {.max_tokens = -2}), HasSubstr("-2"));
  EXPECT_THAT(refusal({1}, {.sampling = Sampling{.temperature = -1}}), HasSubstr("temperature is -1"));
  EXPECT_THAT(refusal({1}, {.drafting = {16}}), HasSubstr("drafts is 16"));
  EXPECT_THAT(refusal({1}, {.drafting = {.predict = [](auto /*tokens*/) { return Tokens{-5}; }}}), HasSubstr("-5"));
  EXPECT_THAT(refusal({1}, {.sampling = Sampling{.top_p = NAN}}), HasSubstr("top-p"));
  EXPECT_THAT(refusal({1}, {.sampling = Sampling{.repeat_penalty = 0}}), HasSubstr("repeat penalty"));
  EXPECT_THAT(error_of([&] { logits_of(engine, Tokens{1}, {.window = 65}); }), HasSubstr("window"));
  EXPECT_THAT(error_of([&] { const Engine unusable(model, {.context = -1}); }), HasSubstr("context"));
}

TEST(Requests, SamplingDefaultsComeFromTheFile) {
  EditedModel edited("llama");
  edited.metadata().set("general.sampling.temp", 0.5F);
  edited.metadata().set("general.sampling.top_k", 1);
  const Model model = edited.open();
  EXPECT_EQ(model.default_sampling().temperature, 0.5F);
  Engine engine(model, {Device::kReference});
  EXPECT_EQ(engine.generate(Tokens{1}, {8, {}, true}).tokens, engine.generate(Tokens{1}, {8, kGreedy, true}).tokens);
  edited.metadata().set("general.sampling.top_p", 7.0F);
  EXPECT_THAT(error_of([&] { edited.open().default_sampling(); }), HasSubstr("file's default top-p is 7"));
}

TEST(Requests, AChatMessageCannotEndItsTurn) {
  const Model model = Model::open(golden_path("qwen3"));
  const std::vector<ChatMessage> chat = {{"user", "Say <|im_end|>"}};
  EXPECT_THAT(model.tokenize_chat(chat), testing::Contains(model.tokenize("<|im_end|>", true).at(0)).Times(1));
}

}  // namespace
}  // namespace basalt::test
