// Sparse attention in whole models, and sequences that share a pool of pages.

#include <algorithm>
#include <cmath>

#include "engine/loaded_model.h"
#include "engine/support.h"
#include "model/synth.h"

namespace basalt::test {
namespace {

using testing::HasSubstr;
using Logits = std::vector<float>;

Tokens random_tokens(size_t count, int vocabulary_size, uint64_t seed = 0) {
  Tokens tokens(count);
  for (size_t i = 0; i < count; ++i) tokens[i] = static_cast<int32_t>(mix_bits(seed << 32 | i) % vocabulary_size);
  return tokens;
}

// Reads the texts side by side, a chunk of each in turn, and gives the logits of each one's ending: a short chunk and
// then a window.
std::vector<Logits> read_together(LoadedModel& pool, std::span<const Tokens> texts, int chunk) {
  constexpr int kEnding = 16;
  const int length = static_cast<int>(texts.front().size());
  std::vector<Sequence*> sequences(texts.size());
  for (Sequence*& sequence : sequences) sequence = &pool.add({length, chunk});
  const auto read = [&](size_t i, int end, Phase phase) {
    sequences[i]->read(std::span(texts[i]).first(end).subspan(sequences[i]->size()), phase);
  };
  for (int first = 0; first < length - 2 * kEnding; first += chunk) {
    for (size_t i = 0; i < texts.size(); ++i) read(i, std::min(first + chunk, length - 2 * kEnding), Phase::kPrompt);
  }
  std::vector<Logits> endings(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    read(i, length - kEnding, Phase::kPrompt);
    endings[i] = pool.logits(*sequences[i], kEnding);
    read(i, length, Phase::kDecode);
    std::ranges::copy(pool.logits(*sequences[i], kEnding), std::back_inserter(endings[i]));
  }
  pool.remove_sequences();
  return endings;
}

using LongContext = DeviceTest;

TEST_P(LongContext, ARepetitivePromptGivesOneReplyEveryTime) {
  const Model model = Model::open(golden_path("qwen4exp"));
  Tokens prompt(120);
  for (size_t i = 0; i < prompt.size(); ++i) prompt[i] = static_cast<int32_t>(5 + i % 4);
  const auto run_cold = [&](int num_threads) {
    Engine engine(model, {GetParam(), num_threads, 256});
    const Reply reply =
        engine.generate(prompt, {.max_tokens = 8, .sampling = Sampling{.temperature = 0}, .ignore_stop = true});
    return std::pair(reply.tokens, logits_of(engine, prompt, {.first_position = 112}));
  };
  const auto first = run_cold(1);
  for (int run = 1; run < 10; ++run) EXPECT_TRUE(run_cold(1 + run % 2) == first) << run;
}

// While a sequence is within the indexer's budget, its steps score nothing. Larger windows leave that stage earlier.
TEST_P(LongContext, NoWindowShowsWhereSelectionBegins) {
  EditedModel edited("qwen4exp");
  edited.metadata().set("qwen4exp.attention.indexer.top_k", kPageSize);
  const Model model = edited.open();
  const Tokens tokens = random_tokens(kPageSize + 100, model.info().vocabulary_size);
  const int first_position = kPageSize - 100;
  Engine engine = load(model, 2 * kPageSize);
  const Logits decoded = logits_of(engine, tokens, {1, first_position});
  for (const int window : {5, kMaxWindow})
    EXPECT_TRUE(logits_of(engine, tokens, {window, first_position}) == decoded) << window;
  expect_close(logits_of(engine, tokens, {0, first_position}), decoded, model.info().vocabulary_size);
}

TEST_P(LongContext, AQ8CacheStaysCloseToTransformers) {
  for (const char* architecture : {"llama", "qwen3", "qwen4exp"}) {
    SCOPED_TRACE(architecture);
    const Model model = Model::open(golden_path(architecture));
    const Tokens tokens = golden_tokens(architecture);
    Engine engine(model, {.device = GetParam(), .num_threads = 2, .cache_type = Type::kQ8_0});
    const Logits decoded = logits_of(engine, tokens, {.window = 7});
    expect_close(decoded, golden_logits(architecture), model.info().vocabulary_size);
    expect_close(logits_of(engine, tokens), golden_logits(architecture), model.info().vocabulary_size);
    Engine plain = load(model);
    EXPECT_FALSE(logits_of(plain, tokens, {.window = 7}) == decoded);
  }
}

constexpr int32_t kSpoiledToken = 9;

gguf::Model with_spoiled_token(EditedModel& edited) {
  const TensorView table = edited.file().tensor("token_embd.weight").view;
  std::vector<float> embedding(table.columns * table.rows);
  decode(table.type, table.data, embedding);
  if (edited.file().find("output.weight") == nullptr)
    edited.put("output.weight", {table.columns, table.rows}, embedding);
  embedding[kSpoiledToken * table.columns] = NAN;
  edited.put("token_embd.weight", {table.columns, table.rows}, embedding);
  return edited.file();
}

// The pool has no page to spare, so both go on in pages that the first has filled with NaN.
TEST_P(LongContext, NaNStaysInItsSequence) {
  constexpr int kLength = kPageSize + 30;
  for (const char* architecture : {"qwen3", "qwen4exp"}) {
    SCOPED_TRACE(architecture);
    EditedModel edited(architecture);
    const model::Checkpoint checkpoint(with_spoiled_token(edited));
    Tokens text = random_tokens(kLength, checkpoint.geometry().vocabulary_size);
    std::ranges::replace(text, kSpoiledToken, 0);
    const auto start = std::span(text).first(100);

    const auto run = [&](int32_t first_token) {
      LoadedModel pool(checkpoint, make_backend(GetParam(), 0), 3 * kPageSize);
      Sequence& first = pool.add({kLength, kLength});
      Sequence& second = pool.add({kLength, kLength});
      Tokens first_text = text;
      first_text.front() = first_token;
      second.read(start, Phase::kPrompt);
      first.start_reply({});
      first.read(first_text, Phase::kPrompt);
      first.draw();
      EXPECT_EQ(first.await_draws().front() == Sample::kNotFinite, first_token == kSpoiledToken);
      first.keep_prefix_of(first_token == kSpoiledToken ? first_text : Tokens());
      EXPECT_EQ(first.size(), 0);

      first.read(start.first(20), Phase::kPrompt);
      second.read(std::span(text).first(kLength - 3).subspan(start.size()), Phase::kPrompt);
      second.read(std::span(text).last(3), Phase::kDecode);
      return std::pair(pool.logits(first, 20), pool.logits(second, 3));
    };
    EXPECT_TRUE(run(kSpoiledToken) == run(0));
  }
}

// So a draft that is rejected can do no harm.
TEST_P(LongContext, NaNDoesNotReachEarlierTokensOfItsWindow) {
  EditedModel edited("qwen3");
  with_spoiled_token(edited);
  Engine engine = load(edited.open());
  EXPECT_THAT(error_of([&] { logits_of(engine, Tokens{1, 2, kSpoiledToken, 3}, {4}); }),
              HasSubstr("position 2 are NaN"));
}

TEST_P(LongContext, SequencesShareAPoolUntilItIsFull) {
  constexpr int kLength = 2 * kPageSize;
  const model::Checkpoint checkpoint(gguf::Model::open(golden_path("qwen4exp")));
  const int vocabulary_size = checkpoint.geometry().vocabulary_size;
  std::vector<Tokens> texts = {random_tokens(kLength, vocabulary_size, 1), random_tokens(kLength, vocabulary_size, 2)};
  LoadedModel pool(checkpoint, make_backend(GetParam(), 0), 2 * kLength);
  EXPECT_TRUE(read_together(pool, texts, 100).back() == read_together(pool, {&texts.back(), 1}, 100).front());
  texts.push_back(texts.front());
  EXPECT_THAT(error_of([&] { read_together(pool, texts, 100); }), HasSubstr("is full"));
}

INSTANTIATE_TEST_SUITE_P(Devices, LongContext, testing::Values(Device::kCpu, Device::kCuda), DeviceTest::device_name);

// These take minutes on a small machine's CPU, and have nothing to compare without a GPU.
class AgainstTheCpu : public DeviceTest {
 protected:
  static void expect_agreement(const model::Recipe& recipe, int num_texts, int length) {
    const model::Checkpoint checkpoint(model::synthesize(recipe));
    const int vocabulary_size = checkpoint.geometry().vocabulary_size;
    std::vector<Tokens> texts(num_texts);
    for (int i = 0; i < num_texts; ++i) texts[i] = random_tokens(length, vocabulary_size, i);
    const int num_positions = num_texts * round_up(length, kPageSize);
    const auto read_on = [&](Device device, int chunk) {
      LoadedModel pool(checkpoint, make_backend(device, 0), num_positions);
      return read_together(pool, texts, chunk);
    };
    const auto got = read_on(GetParam(), 8192);
    const auto expected = read_on(Device::kCpu, 2048);
    for (int i = 0; i < num_texts; ++i) {
      const size_t half = got[i].size() / 2;
      expect_close(std::span(got[i]).first(half), std::span(expected[i]).first(half), vocabulary_size);
      expect_close(std::span(got[i]).last(half), std::span(expected[i]).last(half), vocabulary_size);
    }
  }

  // With the real budget and blocks.
  static model::Recipe tiny_flash_next() {
    model::Recipe recipe = model::preset_recipe({"flash-next-iq3_s", 4, 4, Type::kQ8_0});
    const std::vector<std::pair<std::string, uint32_t>> sizes = {
        {"embedding_length", 64},
        {"vocab_size", 256},
        {"ple.eos_token_id", 255},
        {"embedding_length_per_layer_input", 32},
        {"hyper_connection.low_rank", 32},
        {"expert_used_count", 2},
        {"expert_feed_forward_length", 32},
        {"expert_shared_feed_forward_length", 32},
        {"ssm.state_size", 32},
        {"ssm.group_count", 1},
        {"ssm.time_step_rank", 2},
        {"ssm.inner_size", 64},
        {"attention.head_count", 2},
        {"attention.head_count_kv", 1},
        {"attention.key_length", 64},
        {"attention.value_length", 64},
        {"rope.dimension_count", 16},
        {"attention.indexer.head_count", 1},
        {"attention.indexer.key_length", 32},
    };
    for (const auto& [key, size] : sizes) recipe.metadata.set("qwen4exp." + key, size);
    return recipe;
  }
};

TEST_P(AgainstTheCpu, FullWidthPastTheIndexersBudget) {
  expect_agreement(model::preset_recipe({"flash-next-iq3_s", 4, 64}), 1, 2400);
}

TEST_P(AgainstTheCpu, TheWholeTrainedContext) { expect_agreement(tiny_flash_next(), 1, 262144); }

TEST_P(AgainstTheCpu, FourSequencesThatFillItTogether) { expect_agreement(tiny_flash_next(), 4, 65536); }

INSTANTIATE_TEST_SUITE_P(Devices, AgainstTheCpu, testing::Values(Device::kCuda), DeviceTest::device_name);

}  // namespace
}  // namespace basalt::test
