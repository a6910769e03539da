// Whole models against the logits of transformers.

#include <array>
#include <cstring>

#include "engine/support.h"

namespace basalt::test {
namespace {

constexpr std::array kArchitectures = {"llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp"};

using Logits = DeviceTest;

TEST_P(Logits, MatchTransformersAndDoNotDependOnTheWindow) {
  for (const char* architecture : kArchitectures) {
    SCOPED_TRACE(architecture);
    const Model model = Model::open(golden_path(architecture));
    const Tokens tokens = golden_tokens(architecture);
    const std::vector<float> golden = golden_logits(architecture);
    Engine engine = load(model);

    expect_close(logits_of(engine, tokens), golden, model.info().vocabulary_size);
    const std::vector<float> decoded = logits_of(engine, tokens, {.window = 1});
    expect_close(decoded, golden, model.info().vocabulary_size);
    // The reference is slow, and takes a window's tokens one by one.
    const auto some_tokens = std::span(tokens).first(GetParam() == Device::kReference ? 20 : tokens.size());
    for (const int window : {3, 8}) {
      const std::vector<float> windowed = logits_of(engine, some_tokens, {.window = window});
      EXPECT_EQ(std::memcmp(windowed.data(), decoded.data(), windowed.size() * sizeof(float)), 0) << window;
    }
  }
}

using LongPrompts = Logits;

TEST_P(LongPrompts, MatchDecodingPastTheFirstChunk) {
  const Model model = Model::open(golden_path("qwen4exp"));
  const int length = GetParam() == Device::kCuda ? 8192 + 100 : 512 + 100;
  Tokens tokens = golden_tokens("qwen4exp");
  while (std::ssize(tokens) < length) tokens.push_back(tokens[tokens.size() * 7 % 101]);
  Engine engine = load(model, length);
  const int first_position = length - 110;
  expect_close(logits_of(engine, tokens, {.first_position = first_position}),
               logits_of(engine, tokens, {.window = 64, .first_position = first_position}),
               model.info().vocabulary_size);
}

INSTANTIATE_TEST_SUITE_P(Devices, Logits, DeviceTest::all_devices(), DeviceTest::device_name);
INSTANTIATE_TEST_SUITE_P(Devices, LongPrompts, testing::Values(Device::kCpu, Device::kCuda), DeviceTest::device_name);

}  // namespace
}  // namespace basalt::test
