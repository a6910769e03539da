#include <cmath>
#include <cstring>
#include <iterator>

#include "basalt/engine.h"
#include "base/fail.h"
#include "formats/encode.h"
#include "gguf/model.h"
#include "gguf/scratch.h"
#include "hub/cache.h"
#include "hub/import/lazy_tensor.h"

namespace basalt::hub {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

std::string data_path(const std::string& name) { return "tests/data/checkpoints/" + name; }

std::vector<float> row_of(const gguf::Tensor& tensor, int64_t row) {
  std::vector<float> values(tensor.view.columns);
  decode(tensor.view.type, tensor.view.row(row), values);
  return values;
}

std::vector<float> row_of(const Safetensors& weights, const std::string& name, int64_t row) {
  const LazyTensor tensor = read_stored(name, weights.tensors().at(name));
  std::vector<float> values(tensor.columns());
  tensor.read_row(row, values);
  return values;
}

class Import : public testing::Test {
 protected:
  // Converts a copy of a checkpoint, in one of whose files `from` has become `to`.
  std::string error_with(const std::string& name, const std::string& file, std::string_view from, std::string_view to) {
    fs::remove_all(copy);
    fs::copy(data_path(name), copy);
    std::string contents = contents_of(copy + file);
    save_file(copy + file, contents.replace(contents.find(from), from.size(), to));
    return error_of([&] { convert(copy, output, Type::kQ8_0, {}); });
  }

  ScratchFolder folder;
  std::string copy = folder / "copy/";
  std::string output = folder / "model.gguf";
};

class ImportOfEach : public Import, public testing::WithParamInterface<std::string> {
 protected:
  // For each position, the distance from the logits of transformers, relative to their length. Sorted.
  std::vector<double> errors(Type type) const {
    convert(data_path(GetParam()), output, type, {});
    std::ifstream ids(data_path(GetParam() + ".tokens"));
    const std::vector<int32_t> tokens(std::istream_iterator<int32_t>(ids), {});
    const std::string saved = contents_of(data_path(GetParam() + ".logits.npy"));
    std::vector<double> errors;
    const auto compare = [&](int position, std::span<const float> logits) {
      std::vector<float> expected(logits.size());
      const size_t start = saved.size() - (tokens.size() - position) * logits.size_bytes();
      std::memcpy(expected.data(), &saved.at(start), logits.size_bytes());
      double distance = 0;
      double length = 0;
      for (size_t i = 0; i < logits.size(); ++i) {
        distance = std::hypot(distance, logits[i] - expected[i]);
        length = std::hypot(length, expected[i]);
      }
      errors.push_back(std::isnan(distance) ? INFINITY : distance / length);
    };
    Engine(Model::open(output), {.device = Device::kReference}).compute_logits(tokens, {}, compare);
    std::ranges::sort(errors);
    return errors;
  }
};

TEST_P(ImportOfEach, GivesTheLogitsOfTransformers) {
  EXPECT_LT(errors(Type::kF32).at(23), 1e-4);
  for (const Type type : {Type::kF16, Type::kBF16, Type::kQ8_0}) EXPECT_LT(errors(type).at(12), 0.04);
}

TEST_P(ImportOfEach, CarriesTheTokenizerTemplateAndSampling) {
  convert(data_path(GetParam()), output, Type::kQ8_0, {});
  const gguf::Metadata imported = gguf::Model::open(output).metadata();
  const gguf::Metadata golden = gguf::Model::open("tests/data/golden/" + GetParam() + ".gguf").metadata();
  for (const auto& [key, value] : golden.entries()) {
    if (!key.starts_with("tokenizer.")) continue;
    ASSERT_TRUE(imported.contains(key)) << key;
    EXPECT_TRUE(imported.entries().at(key).bytes == value.bytes) << key;
  }
  EXPECT_EQ(imported.integer("tokenizer.ggml.eot_token_id"), 288);
  const Sampling sampling = Model::open(output).default_sampling();
  EXPECT_EQ(sampling.temperature, 0.6F);
  EXPECT_EQ(sampling.top_p, 0.9F);
  EXPECT_EQ(sampling.top_k, 20);
}

INSTANTIATE_TEST_SUITE_P(Architectures, ImportOfEach,
                         testing::Values("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp"),
                         [](const auto& parameter) { return parameter.param; });

TEST_F(Import, KeepsTheDraftLayer) {
  for (const std::string name : {"qwen35", "qwen4exp"}) {
    const int block = name == "qwen35" ? 3 : 2;
    convert(data_path(name), output, Type::kF32, {});
    const gguf::Model model = gguf::Model::open(output);
    const Safetensors weights(data_path(name));
    const auto stored = [&](const char* role, int row) { return row_of(weights, str("mtp.{}.weight", role), row); };
    const auto imported = [&](const char* stem, int row) {
      return row_of(model.tensor(str("blk.{}.{}.weight", block, stem)), row);
    };
    EXPECT_EQ(model.metadata().integer(str("{}.block_count", name)), block + 1);
    EXPECT_EQ(model.metadata().integer(str("{}.nextn_predict_layers", name)), 1);
    EXPECT_EQ(imported("attn_k", 5), stored("layers.0.self_attn.k_proj", 5));
    EXPECT_EQ(imported("nextn.enorm", 0)[1], stored("pre_fc_norm_embedding", 0)[1] + 1);
    EXPECT_EQ(imported("nextn.hnorm", 0)[1], stored("pre_fc_norm_hidden", 0)[1] + 1);
    if (block == 3) {
      EXPECT_EQ(imported("nextn.eh_proj", 5), stored("fc", 5));
      EXPECT_EQ(imported("nextn.shared_head_norm", 0)[1], stored("norm", 0)[1] + 1);
    } else {
      std::vector<float> joined = stored("fc_embedding", 5);
      for (const float value : stored("fc_hidden", 5)) joined.push_back(value);
      EXPECT_EQ(imported("nextn.eh_proj", 5), joined);
      EXPECT_EQ(imported("nextn.hc_head_norm", 0)[1], stored("hyper_connection_mixer.hc_norm", 0)[1] + 1);
    }
  }
}

TEST_F(Import, StoresATiedHeadOnce) {
  convert(data_path("llama"), output, Type::kQ8_0, {});
  EXPECT_EQ(gguf::Model::open(output).find("output.weight"), nullptr);
}

TEST_F(Import, RefusesUnsupportedSettingsByName) {
  const std::vector<std::array<std::string, 4>> cases = {
      {"qwen3", R"("silu")", R"("gelu")", R"(hidden_act is "gelu")"},
      {"qwen3", R"("attention_bias": false)", R"("attention_bias": true)", "attention_bias is true"},
      {"qwen3", "{", R"({"quantization_config": {"quant_method": "awq"},)", R"(quant_method is "awq")"},
      {"qwen3", R"("yarn")", R"("longrope")", R"(rope_type is "longrope")"},
      {"qwen3", R"("yarn")", R"("yarn", "beta_fast": 16)", "beta_fast is 16"},
      {"qwen3", R"("hidden_size": 32)", R"("hidden_size": "32")", R"(hidden_size is "32")"},
      {"qwen3", R"("hidden_size": 32)", R"("hidden_size": 64)", "has the shape"},
      {"qwen3", R"("vocab_size": 301)", R"("vocab_size": 302)", "vocab_size is 302"},
      {"qwen3", "{", "{,", "config.json is not valid JSON"},
      {"qwen3", "{", std::string(100'000, '['), "nested over 64 deep"},
      {"qwen3moe", R"("norm_topk_prob": true)", R"("norm_topk_prob": false)", "norm_topk_prob is false"},
      {"qwen35", R"("linear_num_value_heads": 4)", R"("linear_num_value_heads": 6)", "does not fit config.json"},
      {"qwen4exp", R"("sigmoid")", "null", "output_gate_type is missing"},
  };
  for (const auto& [name, from, to, message] : cases) {
    EXPECT_THAT(error_with(name, "config.json", from, to), HasSubstr(message));
  }
  EXPECT_THAT(error_with("llama", "tokenizer.json", R"("byte_fallback":false)", R"("byte_fallback":true)"),
              HasSubstr("SentencePiece"));
  EXPECT_THAT(error_with("qwen3", "tokenizer.json", "'ll|", ""), HasSubstr("steps are not supported"));
  EXPECT_FALSE(fs::exists(output));
}

TEST_F(Import, RefusesDamagedWeights) {
  const std::string file = "model.safetensors";
  EXPECT_THAT(error_with("llama", file, R"("BF16")", R"("BOOL")"), HasSubstr(R"(has the type "BOOL")"));
  EXPECT_THAT(error_with("llama", file, "[304,", "[305,"), HasSubstr("does not fit its shape"));
  EXPECT_THAT(error_with("llama", file, "o_proj.weight", "o_proj.scales"), HasSubstr("o_proj.scales is not supported"));
  EXPECT_THAT(error_with("llama", file, "model.norm.", "visual.orm."), HasSubstr("lacks the tensor output_norm"));
  EXPECT_THAT(error_with("qwen3", file, "lm_head.weight", "visual._weight"), HasSubstr("lacks the tensor lm_head"));
  EXPECT_THAT(error_with("qwen4exp", file, "shard_11.", "shard_99."), HasSubstr("not all before it"));
  EXPECT_THAT(error_with("qwen3moe", file + ".index.json", "model-0", "../model-0"), HasSubstr("in the same folder"));
  EXPECT_THAT(error_with("qwen3moe", file + ".index.json", "model-0", "absent-0"), HasSubstr("No such file"));

  const std::string contents = contents_of(data_path("llama/" + file));
  const std::string end = contents.substr(contents.size() - 16);
  EXPECT_THAT(error_with("llama", file, end, ""), HasSubstr("cut short"));
  EXPECT_THAT(error_with("llama", file, end, std::string(16, '\xFF')), HasSubstr("not finite"));
  EXPECT_THAT(error_with("llama", file, contents, "version https://git-lfs"), HasSubstr("Git LFS pointer"));
  EXPECT_FALSE(fs::exists(output) || fs::exists(output + ".partial"));
}

TEST_F(Import, ReadsFilesAsWindowsSavesThem) {
  ASSERT_EQ(error_with("qwen35", "chat_template.jinja", "{%", "a\n{%"), "no error");
  const std::string plain = contents_of(output);
  ASSERT_EQ(error_with("qwen35", "chat_template.jinja", "{%", "\xEF\xBB\xBF\x61\r\n{%"), "no error");
  EXPECT_TRUE(contents_of(output) == plain);
}

TEST_F(Import, ConvertsAFolderAgainOnlyWhenItChanges) {
  Settings settings;
  settings.import_folder = folder / "imports";
  fs::copy(data_path("qwen3"), copy);
  const auto import = [&](const ProgressCallback& progress) {
    return import_checkpoint(copy, Type::kQ8_0, settings, progress);
  };
  EXPECT_EQ(error_of([&] { import([](const Progress&) { fail("cancelled"); }); }), "cancelled");
  EXPECT_THAT(files_under(settings.import_folder), ElementsAre(testing::EndsWith("lock")));

  const std::string first = import({});
  EXPECT_EQ(import([](const Progress&) { ADD_FAILURE(); }), first);
  save_file(copy + "generation_config.json", R"({"top_k": 5})");
  EXPECT_EQ(Model::open(import({})).default_sampling().top_k, 5);
  EXPECT_FALSE(fs::exists(first));
}

TEST(Encode, RoundsAsGgmlDoesAndRefusesOverflow) {
  std::vector<float> values = {127, 0.5, -0.5, 0.49999997F, 2.5, -126.4F};
  values.resize(32);
  std::array<std::byte, 128> encoded{};
  ASSERT_TRUE(encode(Type::kQ8_0, values, encoded.data()));
  decode(Type::kQ8_0, encoded.data(), values);
  EXPECT_THAT(std::span(values).first(6), ElementsAre(127, 1, -1, 0, 3, -126));

  values[9] = 100'000;
  EXPECT_TRUE(encode(Type::kQ8_0, values, encoded.data()));
  EXPECT_FALSE(encode(Type::kF16, values, encoded.data()));
  values[9] = NAN;
  EXPECT_FALSE(encode(Type::kQ8_0, values, encoded.data()));
}

}  // namespace
}  // namespace basalt::hub
