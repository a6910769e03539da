#include <map>

#include "engine/support.h"

namespace basalt::test {
namespace {

using Stages = std::map<std::string, StageProfile>;

class Profile : public DeviceTest {
 protected:
  static Stages stages_after(Engine& engine, const Tokens& prompt, int reply_size) {
    engine.generate(prompt, {.max_tokens = reply_size, .ignore_stop = true});
    Stages stages;
    for (const StageProfile& stage : engine.profile_last_step()) {
      EXPECT_TRUE(stages.emplace(stage.name, stage).second) << stage.name;
    }
    return stages;
  }
};

TEST_P(Profile, CountsTheStagesAndTheirWork) {
  const Model model = Model::open(golden_path("qwen3moe"));
  const ModelInfo& info = model.info();
  Engine engine = load(model);
  const Stages token = stages_after(engine, golden_tokens("qwen3moe", 12), 2);
  const Stages chunk = stages_after(engine, golden_tokens("qwen3moe", 12), 1);

  EXPECT_EQ(token.at("experts").count, info.num_layers);
  EXPECT_EQ(token.at("attend").count, info.num_layers);
  EXPECT_EQ(token.at("sample").count, 1);
  EXPECT_FALSE(chunk.contains("sample"));
  EXPECT_EQ(chunk.at("experts").num_flops, 12 * token.at("experts").num_flops);
  EXPECT_GT(chunk.at("experts").size_bytes, token.at("experts").size_bytes);
  // The token sees 13 positions, and those of the chunk 1 to 12.
  EXPECT_EQ(chunk.at("attend").num_flops * 13, token.at("attend").num_flops * 78);

  // A token moves its weights, and a little more.
  size_t size_bytes = 0;
  for (const auto& [name, stage] : token) size_bytes += name == "attend" ? 0 : stage.size_bytes;
  EXPECT_GT(size_bytes, info.bytes_per_token);
  EXPECT_LT(size_bytes, info.bytes_per_token * 5 / 4);
}

TEST_P(Profile, LeavesAnEmptySequenceWithNoTraceInItsState) {
  Engine engine = load(Model::open(golden_path("qwen4exp")));
  const Tokens tokens = golden_tokens("qwen4exp", 10);
  const std::vector<float> before = logits_of(engine, tokens);
  EXPECT_EQ(stages_after(engine, tokens, 2).at("add n-grams").count, 1);
  EXPECT_THROW(engine.profile_last_step(), Error);
  EXPECT_EQ(logits_of(engine, tokens), before);
}

INSTANTIATE_TEST_SUITE_P(, Profile, DeviceTest::all_devices(), DeviceTest::device_name);

}  // namespace
}  // namespace basalt::test
