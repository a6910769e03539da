#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/backends.h"
#include "basalt/error.h"
#include "model/forward.h"
#include "model/loader.h"
#include "model/ngrams.h"
#include "model/synth.h"

namespace basalt::model {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Rope, YarnHasTheFrequenciesOfTransformers) {
  const RopeGeometry rope{.num_pairs = 64, .base = 1e6, .stretch = 4, .yarn_context = 32768};
  const std::vector<float> frequencies = rope.frequencies({});
  const std::map<int, double> expected = {{0, 1},
                                          {23, 0.006978306},
                                          {24, 0.0053753215},
                                          {31, 0.00080295978},
                                          {39, 6.4903943e-05},
                                          {40, 4.4456985e-05},
                                          {63, 3.1023444e-07}};
  for (const auto& [pair, frequency] : expected) EXPECT_NEAR(frequencies[pair] / frequency, 1, 1e-6) << pair;
  EXPECT_FLOAT_EQ(rope.magnitude(), 1.1386294F);
}

TEST(Rope, KeysChooseTheScaling) {
  gguf::Metadata metadata = preset_recipe({"qwen3-8b"}).metadata;
  const float plain = read_geometry(metadata).rope.frequencies({}).back();
  metadata.set("qwen3.rope.scaling.factor", 4.0F);
  const auto summary = [&](std::string_view scaling) {
    metadata.set("qwen3.rope.scaling.type", scaling);
    const RopeGeometry rope = read_geometry(metadata).rope;
    return std::vector{rope.frequencies({}).front(), rope.frequencies({}).back() / plain, rope.magnitude()};
  };
  EXPECT_THAT(summary("none"), ElementsAre(1, 1, 1));
  EXPECT_THAT(summary("linear"), ElementsAre(0.25, 0.25, 1));
  EXPECT_THAT(summary("yarn"), ElementsAre(1, 0.25, testing::Gt(1.1)));
  EXPECT_THAT([&] { summary("longrope"); }, ThrowsMessage<Error>(HasSubstr("longrope")));
}

// The first and last head of each length, with the constants of Qwen3.8-Flash-Next.
TEST(Ngrams, RowsAreThoseOfThePublishedModel) {
  constexpr int32_t kCut = 248044;
  const NgramHash hash{
      .multipliers = {23703573157769, 20109073645365, 8052911324071},
      .heads = {{0, 20000003}, {140000297, 20000077}, {160000374, 20000081}, {300001275, 20000171}},
      .heads_per_length = 2,
      .cut_token = kCut,
  };
  const auto last_rows = [&](const std::vector<int32_t>& tokens) {
    return ngram_rows(hash, tokens, tokens.size() - 1);
  };
  EXPECT_THAT(last_rows({760}), ElementsAre(19535898, 159481876, 169296599, 315261947));
  EXPECT_THAT(last_rows({760, 6511}), ElementsAre(17430990, 141356716, 166290545, 306842449));
  EXPECT_THAT(last_rows({760, 6511, 314}), ElementsAre(7226134, 158087381, 179495640, 310036090));
  EXPECT_THAT(last_rows({760, kCut, 314}), ElementsAre(8260854, 143955837, 178749106, 310651623));
  EXPECT_THAT(last_rows({760, 6511, kCut}), ElementsAre(9776276, 147106444, 160049193, 302685256));
}

Checkpoint without_data(const SynthOptions& options) {
  const Recipe recipe = preset_recipe(options);
  gguf::Model file;
  file.metadata() = recipe.metadata;
  for (const gguf::Tensor& tensor : list_synthetic_tensors(recipe)) file.add(tensor, nullptr);
  return Checkpoint(file);
}

// The table has the published one's size, and only the pages that are written take memory.
TEST(Ngrams, RowsAreReadFromAllOverAFullTable) {
  constexpr uint64_t kRowsPerHead = 20'000'003;
  Recipe recipe = preset_recipe({"flash-next-iq3_s", 2});
  std::vector<uint64_t> offsets(16);
  for (size_t head = 0; head < offsets.size(); ++head) offsets[head] = head * kRowsPerHead;
  recipe.metadata.set("qwen4exp.ple.head_offsets", offsets);
  recipe.metadata.set("qwen4exp.ple.head_vocab_sizes", std::vector(offsets.size(), kRowsPerHead));
  gguf::Model file;
  file.metadata() = recipe.metadata;
  std::shared_ptr<void> memory;
  for (gguf::Tensor tensor : list_synthetic_tensors(recipe)) {
    if (const size_t size = tensor.view.size_bytes(); tensor.name == kNgramTableName) {
      void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (start == MAP_FAILED) GTEST_SKIP() << "This system does not overcommit memory";
      memory = {start, [size](void* mapped) { munmap(mapped, size); }};
      tensor.view.data = static_cast<std::byte*>(start);
    }
    file.add(tensor, nullptr);
  }
  const Checkpoint checkpoint(file);
  const TensorView& table = checkpoint.file().tensor(kNgramTableName).view;
  ASSERT_GT(table.columns * table.rows, 51'000'000'000);

  const std::vector<int32_t> tokens = {760, 6511, 314};
  const std::vector<int64_t> rows = ngram_rows(checkpoint.geometry().ngrams, tokens, 0);
  const size_t row_size = row_bytes(table.type, table.columns);
  std::vector<float> expected(rows.size() * table.columns);
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::span row(static_cast<std::byte*>(memory.get()) + rows[i] * row_size, row_size);
    fill_random_blocks(table.type, rows[i], 1, row);
    decode(table.type, row.data(), std::span(expected).subspan(i * table.columns, table.columns));
  }
  std::vector<float> got(expected.size());
  read_ngram_embeddings(checkpoint, tokens, 0, got.data());
  EXPECT_TRUE(got == expected);
}

TEST(Synth, PresetsReadTheBytesOfThePublishedPacks) {
  EXPECT_EQ(without_data({"flash-next-q2_0"}).bytes_per_token(), 4'029'253'120);
  EXPECT_EQ(without_data({"flash-next-iq3_s"}).bytes_per_token(), 5'158'730'240);
  EXPECT_EQ(without_data({"flash-next-iq3_s"}).tensors().size(), 1224);
  EXPECT_NEAR(without_data({"flash-next-ud-iq4_xs"}).bytes_per_token(), 5.839e9, 0.0005e9);
  EXPECT_NEAR(without_data({"35b-a3b-q4_k"}).bytes_per_token(), 1.91e9, 0.005e9);
  EXPECT_EQ(without_data({"35b-a3b-q4_k"}).tensors().size(), 733);
}

TEST(Synth, OptionsShrinkEveryPresetAndChangeItsFormat) {
  for (const std::string_view preset : synth_presets()) {
    const Checkpoint checkpoint = without_data({std::string(preset), 1, 0, Type::kQ3_K});
    EXPECT_EQ(checkpoint.geometry().layers.size(), 1);
    EXPECT_EQ(checkpoint.file().tensor(kHeadName).view.type, Type::kQ3_K) << preset;
  }
  const Checkpoint checkpoint = without_data({"flash-next-iq3_s", 4, 16, Type::kQ3_K});
  const TensorView& down = checkpoint.file().tensor("blk.3.ffn_down_exps.weight").view;
  EXPECT_EQ(down.count, 16);
  EXPECT_EQ(down.type, Type::kIQ4_NL);
  EXPECT_EQ(checkpoint.file().tensor("blk.3.hc_attn_down.weight").view.type, Type::kBF16);
}

TEST(Synth, RefusesBadOptions) {
  EXPECT_THAT([] { without_data({"flash"}); }, ThrowsMessage<Error>(HasSubstr("flash-next-q2_0")));
  EXPECT_THAT([] { without_data({"qwen3-8b", 0, 8}); }, ThrowsMessage<Error>(HasSubstr("no experts")));
  EXPECT_THAT([] { without_data({"35b-a3b-q4_k", -1}); }, ThrowsMessage<Error>(HasSubstr("layers")));
  EXPECT_THAT([] { without_data({"35b-a3b-q4_k", 1, 4}); }, ThrowsMessage<Error>(HasSubstr("expert_count")));
}

TEST(Synth, TokensSpreadOverTheExperts) {
  constexpr int kTokens = 48;
  constexpr int kExperts = 32;
  Recipe recipe = preset_recipe({"35b-a3b-q4_k", 4, kExperts});
  for (const char* key : {"embedding_length", "vocab_size", "expert_feed_forward_length"}) {
    recipe.metadata.set(std::string("qwen35moe.") + key, 256U);
  }
  for (const char* key : {"attention.head_count", "ssm.group_count", "ssm.time_step_rank"}) {
    recipe.metadata.set(std::string("qwen35moe.") + key, 2U);
  }
  recipe.metadata.set("qwen35moe.ssm.inner_size", 256U);
  const Checkpoint checkpoint(synthesize(recipe));
  const Geometry& geometry = checkpoint.geometry();
  const std::unique_ptr<Backend> backend = make_reference_backend();
  const LoadedWeights weights(checkpoint, *backend, {});
  Allocator allocator(*backend);
  const PagePool pool(geometry, kTokens, Type::kF16, *backend, allocator);
  const State state(geometry, kTokens, pool, allocator);
  const Activations activations(geometry, kTokens, allocator);
  std::vector<int32_t> tokens(kTokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  ForwardPass pass(geometry, weights.weights(), state, activations);
  pass.embed(tokens.data());
  pass.run_layers(0, geometry.layers.size(), nullptr);
  backend->compile({kTokens, Phase::kPrompt, allocator.take<int32_t>(1)}, pass.finish())->run();

  const std::span residual(activations.residual, static_cast<size_t>(kTokens) * geometry.width);
  EXPECT_TRUE(std::ranges::all_of(residual, [](float value) { return std::abs(value) < 250; }));
  const std::span routes(activations.routes.experts, static_cast<size_t>(kTokens) * geometry.experts_per_token);
  const int fair_share = static_cast<int>(routes.size()) / kExperts;
  for (int expert = 0; expert < kExperts; ++expert) {
    EXPECT_NEAR(std::ranges::count(routes, expert), fair_share, fair_share - 1) << expert;
  }
}

}  // namespace
}  // namespace basalt::model
