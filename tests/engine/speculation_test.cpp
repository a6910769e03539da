// Speculation never changes a token, and the MTP layer computes what its definition says.

#include <array>
#include <filesystem>
#include <numeric>

#include "base/fail.h"
#include "engine/loaded_model.h"
#include "engine/support.h"
#include "gguf/writer.h"
#include "model/draft_file.h"
#include "model/synth.h"

namespace basalt::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::array kHybrids = {"qwen35", "qwen35moe", "qwen4exp"};
const Drafting kOff{0};
// So hot that the noise decides most draws. A guess under the same noise is then right, even from random weights.
constexpr Sampling kNoisy{.temperature = 12, .top_k = 0, .top_p = 1, .seed = 1};
constexpr std::array<Sampling, 4> kRules = {{
    {.temperature = 0},
    kNoisy,
    {.temperature = 0, .repeat_penalty = 1.2F, .presence_penalty = 0.5F, .frequency_penalty = 0.3F},
    {.temperature = 1, .top_k = 20, .top_p = 0.9F, .min_p = 0.05F, .presence_penalty = -2, .seed = 2},
}};

std::string draft_path(const std::string& architecture) { return golden_path(architecture, ".draft.gguf"); }

Model open_with_draft(const std::string& architecture) {
  const bool is_hybrid = std::ranges::count(kHybrids, architecture) > 0;
  return Model::open(golden_path(architecture), is_hybrid ? draft_path(architecture) : "");
}

Tokens long_prompt(const std::string& architecture, size_t size) {
  Tokens tokens = golden_tokens(architecture, size);
  while (tokens.size() < size) tokens.push_back(tokens[tokens.size() * 7 % 101]);
  return tokens;
}

Tokens joined(Tokens tokens, const Tokens& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
  return tokens;
}

// Knows the text. Of its drafts the first few are right: none, then one, and so on up to all.
Drafting scripted(const Tokens& text, int depth, size_t first_step = 0) {
  return {.max_drafts = depth, .predict = [=, step = first_step](std::span<const int32_t> tokens) mutable {
            Tokens drafts(text.begin() + std::ssize(tokens), text.end());
            const size_t num_right = step++ % (depth + 1);
            if (num_right < drafts.size()) drafts[num_right] = drafts[num_right] == 7 ? 8 : 7;
            return drafts;
          }};
}

Drafting guessed(int depth) { return {.max_drafts = depth, .adaptive = false, .lookup = false}; }

class Speculation : public DeviceTest {
 protected:
  // The reference is slow, and serves to try a GPU's order of work.
  static bool is_slow() { return GetParam() == Device::kReference; }

  static Reply fresh_reply(Engine& engine, const Tokens& prompt, int size, const Sampling& rule, Drafting drafting) {
    engine.reset();
    return engine.generate(
        prompt, {.max_tokens = size, .sampling = rule, .ignore_stop = true, .drafting = std::move(drafting)});
  }
};

// The replies cross the end of the first page, and many indexer blocks.
TEST_P(Speculation, EveryDepthGivesTheSameTokens) {
  for (const std::string architecture : {"llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp"}) {
    if (is_slow() && architecture != "qwen4exp") continue;
    Engine engine = load(open_with_draft(architecture), 512);
    const Tokens prompt = long_prompt(architecture, is_slow() ? 5 : kPageSize - 17);
    const int size = is_slow() ? 12 : 40;
    std::vector<Tokens> expected(kRules.size());
    for (size_t i = 0; i < kRules.size(); ++i)
      expected[i] = fresh_reply(engine, prompt, size, kRules.at(i), kOff).tokens;

    for (int depth = 1; depth <= (is_slow() ? 4 : Drafting::kMaxDrafts); ++depth) {
      SCOPED_TRACE(str("{} at depth {}", architecture, depth));
      const size_t rule = depth % kRules.size();
      const Drafting script = scripted(joined(prompt, expected[rule]), depth, depth * 3 / 4);
      const Reply reply = fresh_reply(engine, prompt, size, kRules.at(rule), script);
      EXPECT_EQ(reply.tokens, expected[rule]);
      EXPECT_GE(reply.num_accepted_drafts, size / 4);
      EXPECT_EQ(1 + reply.num_decode_steps + reply.num_accepted_drafts, size);
      if (!engine.has_draft_layer()) continue;
      const size_t other = depth <= 4 ? rule : 1;
      EXPECT_EQ(fresh_reply(engine, prompt, size, kRules.at(other), guessed(depth)).tokens, expected[other]);
    }
  }
}

TEST_P(Speculation, LongRepliesMixGuessesAndLookUps) {
  Engine engine = load(open_with_draft("qwen4exp"), 512);
  const int size = is_slow() ? 16 : 256;
  // Rewarding repeats makes text that the look-up can draft.
  for (const Sampling& rule : {kRules[0], Sampling{.temperature = 1.5F, .frequency_penalty = -1, .seed = 3}}) {
    const Tokens prompt = golden_tokens("qwen4exp", 9);
    const Tokens expected = fresh_reply(engine, prompt, size, rule, kOff).tokens;
    EXPECT_EQ(fresh_reply(engine, prompt, size, rule, {}).tokens, expected);
    const Reply reply = fresh_reply(engine, prompt, size, rule, {.max_drafts = 3, .adaptive = false});
    EXPECT_EQ(reply.tokens, expected);
    EXPECT_GE(reply.num_accepted_drafts, rule.frequency_penalty < 0 ? size / 16 : 0);
  }
}

TEST_P(Speculation, GuessesShareTheNoiseOfTheDraws) {
  Engine engine = load(open_with_draft("qwen35moe"));
  const Reply reply = fresh_reply(engine, {1, 2}, 60, kNoisy, guessed(3));
  EXPECT_GT(reply.num_accepted_drafts, reply.num_drafts / 2);
}

// However a reply ends, the next turn finds the state that it would without drafts.
TEST_P(Speculation, RepliesEndAsWithoutDrafts) {
  const Tokens prompt = golden_tokens("qwen4exp", 4);
  EditedModel edited("qwen4exp");
  Engine plain = load(edited.open());
  const Reply whole = fresh_reply(plain, prompt, 12, kNoisy, kOff);
  edited.metadata().set("tokenizer.ggml.eos_token_id", whole.tokens[7]);
  edited.open();
  const Model model = Model::open(edited.path("model.gguf"), draft_path("qwen4exp"));
  Engine engine = load(model, 64);
  const auto converse = [&](GenerateOptions options, const Drafting& drafting) {
    engine.reset();
    options.drafting = drafting;
    const Reply first = engine.generate(prompt, options);
    const Reply second = engine.generate(joined(joined(prompt, first.tokens), {5}), {2, kRules[0], true});
    return std::tuple(first.tokens, first.text, first.finish_reason, second.num_cached_tokens, second.tokens);
  };

  const Sampling rule = kNoisy;
  ASSERT_EQ(engine.generate(prompt, {12, rule}).tokens.size(), 7);
  std::vector<GenerateOptions> endings = {{12, rule}, {6, rule, true}};
  for (const int size : {3, 4}) {
    endings.push_back(
        {.sampling = rule, .stop_strings = {"never", fresh_reply(engine, prompt, size, rule, kOff).text}});
  }
  for (const GenerateOptions& options : endings) {
    const auto expected = converse(options, kOff);
    EXPECT_GT(std::get<3>(expected), prompt.size());
    EXPECT_EQ(converse(options, guessed(3)), expected);
    EXPECT_EQ(converse(options, scripted(joined(prompt, whole.tokens), 15, 15)), expected);
  }

  Engine small = load(model, 11);
  const Reply full = fresh_reply(small, prompt, 100, rule, guessed(5));
  EXPECT_EQ(full.finish_reason, FinishReason::kContextFull);
  EXPECT_EQ(full.tokens, Tokens(whole.tokens.begin(), whole.tokens.begin() + 8));
}

TEST_P(Speculation, ACancelledReplyCanBeResumed) {
  Engine engine = load(open_with_draft("qwen4exp"));
  const Tokens prompt = golden_tokens("qwen4exp", 4);
  const Tokens whole = fresh_reply(engine, prompt, 16, kNoisy, kOff).tokens;
  std::atomic<bool> cancel = false;
  int count = 0;
  const auto cancel_at_fifth = [&](int32_t /*token*/, std::string_view /*text*/) { cancel = ++count >= 5; };
  const Tokens start = engine.generate(prompt, {{}, kNoisy, true, &cancel, cancel_at_fifth, {}, guessed(3)}).tokens;
  const Reply rest = engine.generate(joined(prompt, start), {16 - static_cast<int>(start.size()), kNoisy, true});
  EXPECT_EQ(rest.num_prompt_tokens, 1);
  EXPECT_EQ(joined(start, rest.tokens), whole);
}

INSTANTIATE_TEST_SUITE_P(Devices, Speculation, DeviceTest::all_devices(), DeviceTest::device_name);

// A sequence of a model with its MTP layer, driven step by step.
class Drafter {
 public:
  Drafter(const std::string& architecture, Device device)
      : checkpoint_(model::join_draft_file(gguf::Model::open(golden_path(architecture)),
                                           gguf::Model::open(draft_path(architecture)))),
        loaded_(checkpoint_, make_backend(device, 2), kLimits.context),
        sequence_(loaded_.add(kLimits)) {}

  Sequence& start(std::span<const int32_t> prompt) {
    sequence_.clear();
    sequence_.start_reply({});
    sequence_.read(prompt, Phase::kPrompt);
    sequence_.brief_draft_layer(prompt.subspan(1));
    sequence_.draw();
    sequence_.await_draws();
    return sequence_;
  }

  std::vector<float> last_logits_of_guesses(int depth) {
    sequence_.open(depth);
    std::vector<float> logits(checkpoint_.geometry().vocabulary_size);
    sequence_.copy_guess_logits(logits);
    return logits;
  }

 private:
  static constexpr SequenceLimits kLimits{256, 256};

  model::Checkpoint checkpoint_;
  LoadedModel loaded_;
  Sequence& sequence_;
};

using DraftLayer = DeviceTest;

TEST_P(DraftLayer, MatchesAnIndependentImplementation) {
  for (const std::string architecture : kHybrids) {
    SCOPED_TRACE(architecture);
    Drafter drafter(architecture, GetParam());
    std::vector<float> logits;
    const Tokens lengths = golden_tokens(architecture + ".draft", GetParam() == Device::kReference ? 4 : SIZE_MAX);
    for (size_t i = 0; i < lengths.size(); ++i) {
      drafter.start(golden_tokens(architecture, lengths[i]));
      std::ranges::copy(drafter.last_logits_of_guesses(static_cast<int>(i % 3) + 1), std::back_inserter(logits));
    }
    const std::vector<float> golden = golden_logits(architecture + ".draft");
    expect_close(logits, std::span(golden).first(logits.size()), logits.size() / lengths.size());
  }
}

TEST_P(DraftLayer, GuessesAlikeHoweverTheTokensWereDrawn) {
  Drafter drafter("qwen4exp", GetParam());
  const Tokens prompt = golden_tokens("qwen4exp", 38);
  Sequence& sequence = drafter.start(prompt);
  const auto step = [&](auto drafts) {
    sequence.open(drafts);
    sequence.close();
    sequence.await_draws();
  };
  for (int i = 0; i < 9; ++i) step(0);
  const Tokens text(sequence.tokens().begin(), sequence.tokens().end());
  const std::vector<float> expected = drafter.last_logits_of_guesses(2);

  drafter.start(prompt);
  for (const int num_right : {2, 0, 4}) {
    Tokens drafts(text.begin() + std::ssize(sequence.tokens()), text.end());
    drafts.resize(6);
    drafts[num_right] ^= 1;
    drafter.last_logits_of_guesses(3);
    step(std::span<const int32_t>(drafts));
  }
  EXPECT_THAT(text, testing::ElementsAreArray(sequence.tokens()));
  EXPECT_EQ(drafter.last_logits_of_guesses(2), expected);
}

INSTANTIATE_TEST_SUITE_P(Devices, DraftLayer, DeviceTest::all_devices(), DeviceTest::device_name);

std::vector<std::string> notices_of(const Model& model) {
  std::vector<std::string> notices;
  const Engine engine(model, {.device = Device::kReference, .context = 8, .on_notice = [&](std::string_view line) {
                                notices.emplace_back(line);
                              }});
  EXPECT_EQ(engine.has_draft_layer(), model.info().has_draft_layer);
  return notices;
}

TEST(DraftFiles, OneThatDoesNotFitIsRefusedByName) {
  const auto refusal = [](const std::function<void(EditedModel&)>& edit) {
    EditedModel draft(gguf::Model::open(draft_path("qwen4exp")));
    edit(draft);
    gguf::write(draft.path("side.gguf"), draft.file());
    return error_of([&] { Model::open(golden_path("qwen4exp"), draft.path("side.gguf")); });
  };
  const auto with_key = [&](const char* key, auto value) {
    return refusal([&](EditedModel& draft) { draft.metadata().set(key, value); });
  };
  EXPECT_EQ(with_key("qwen4exp.context_length", 99), "no error");
  EXPECT_THAT(with_key("qwen4exp.embedding_length", 512),
              AllOf(HasSubstr("side.gguf does not fit"), HasSubstr("embedding_length\" is 512, and the model's 256")));
  EXPECT_THAT(with_key("qwen4exp.block_count", 49), HasSubstr("follows 48 layers, and the model has 3"));
  EXPECT_THAT(with_key("general.architecture", "qwen35"), HasSubstr("architecture is \"qwen35\""));
  const std::vector<std::string> tokens = {"a", "b"};
  EXPECT_THAT(with_key("tokenizer.ggml.tokens", std::span(tokens)), HasSubstr("vocabulary has 2 tokens"));
  EXPECT_THAT(refusal([](EditedModel& draft) { draft.remove("blk.3.attn_v.weight"); }),
              HasSubstr("lacks the tensor blk.3.attn_v"));
  EXPECT_THAT(
      refusal([](EditedModel& draft) { draft.put("blk.3.nextn.hnorm.weight", {256}, std::vector<float>(256)); }),
      HasSubstr("hnorm.weight has the shape [256]"));
  EXPECT_THAT(error_of([] { Model::open(golden_path("qwen4exp"), golden_path("qwen4exp")); }),
              HasSubstr("no MTP layer"));
  EXPECT_THAT(error_of([] { Model::open(golden_path("llama"), draft_path("qwen35")); }),
              HasSubstr("llama models have no"));
}

TEST(DraftFiles, OneBesideTheModelIsFoundIfItFits) {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  for (const char* name : {"Q4 é", "MTP"}) fs::create_directory(folder / name);
  const std::string path = folder / "Q4 é/model.gguf";
  fs::copy(golden_path("qwen4exp"), path);
  EXPECT_FALSE(Model::open(path).info().has_draft_layer);

  fs::copy(draft_path("qwen35"), folder / "Q4 é/mtp-other-Q8_0.gguf");
  EXPECT_THAT(notices_of(Model::open(path)), ElementsAre(HasSubstr("mtp-other-Q8_0.gguf does not fit")));

  fs::copy(draft_path("qwen4exp"), folder / "MTP/mtp-model-BF16.gguf");
  const Model model = Model::open(path);
  EXPECT_TRUE(model.info().has_draft_layer);
  EXPECT_THAT(notices_of(model), testing::IsEmpty());
  EXPECT_FALSE(Engine(model, {.device = Device::kReference, .context = 8, .draft_layer = false}).has_draft_layer());
}

// The head is cut into pages only for a large vocabulary.
TEST(DraftHead, FollowsTheTextIntoAnyPartOfTheVocabulary) {
  constexpr int kVocabularySize = 10 * Shortlist::kPageSize + 5;
  constexpr int64_t kWidth = 32;
  model::Recipe recipe{gguf::Model::open(draft_path("qwen35")).metadata(), {}, Type::kQ8_0};
  recipe.metadata.set("qwen35.embedding_length", kWidth);
  recipe.metadata.set("qwen35.vocab_size", kVocabularySize);
  // The logits are zeros, but for the last page, where they are large for one token of any two.
  EditedModel edited(model::synthesize(recipe));
  std::vector<float> head(kWidth * kVocabularySize);
  head[head.size() - 1] = 1000;
  head[head.size() - 1 - kWidth] = -1000;
  edited.put("output.weight", {kWidth, kVocabularySize}, head);
  Engine engine(edited.open(), {Device::kCpu, 2, 256});
  const Reply reply = engine.generate(Tokens{1}, {.max_tokens = 100, .sampling = kRules[0], .drafting = guessed(1)});
  EXPECT_THAT(reply.tokens, testing::Each(testing::Ge(kVocabularySize - 2)));
  EXPECT_GT(reply.num_accepted_drafts, 5);
}

}  // namespace
}  // namespace basalt::test
