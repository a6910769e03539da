// Every command but `run`.

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <sstream>

#include "apps/process.h"

namespace basalt {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;

const Words kOneThread = {"--device", "cpu", "-t", "1"};
const Words kReference = {"--device", "reference"};

struct Array {
  std::string header;
  std::vector<float> values;
};

Array read_npy(const std::string& path) {
  const std::string bytes = contents_of(path);
  const size_t start = 10 + static_cast<uint8_t>(bytes.at(8));
  Array array = {bytes.substr(0, start), std::vector<float>((bytes.size() - start) / sizeof(float))};
  std::memcpy(array.values.data(), &bytes[start], bytes.size() - start);
  return array;
}

void expect_near(const Array& got, const Array& expected) {
  EXPECT_EQ(got.header, expected.header);
  EXPECT_THAT(got.values, testing::Pointwise(testing::FloatNear(1e-3), expected.values));
}

Words field_of_rows(const json& report, const char* key) {
  Words values;
  for (const json& row : report.at("results")) values.push_back(row.at(key));
  return values;
}

class Commands : public CommandTest {
 protected:
  Array logits_of(const std::string& model, const std::string& tokens, const Words& options = kReference) const {
    output_of(Words{"logits", "-m", model, "--tokens", tokens, "--out", folder / "out.npy"} + options);
    return read_npy(folder / "out.npy");
  }
};

TEST_F(Commands, HelpAndUsageErrors) {
  EXPECT_THAT(output_of({}), HasSubstr("perplexity"));
  EXPECT_THAT(output_of({"run", "-h"}), ContainsRegex("-hf, +--hf-repo"));
  EXPECT_THAT(output_of({"bench"}), HasSubstr("kernels"));
  EXPECT_THAT(output_of({"--version"}), ContainsRegex("^basalt [0-9]"));
  expect_refusal({"dance"}, "dance");
  expect_refusal({"bench", "model", "--fast"}, "basalt bench model --help");
  expect_refusal({"inspect"}, "-m PATH");
}

TEST_F(Commands, ABadModelIsNamed) {
  const std::string whole = contents_of(kChatModel);
  for (const Words& command : {Words{"inspect"}, {"run", "-p", "a"}, {"tokenize", "-p", "a"}, {"bench", "model"}}) {
    expect_refusal(command + Words{"-m", save("cut.gguf", whole.substr(0, whole.size() / 2))}, "cut.gguf");
    expect_refusal(command + Words{"-m", save("page.gguf", "<!DOCTYPE html><html></html>")}, "page.gguf");
    expect_refusal(command + Words{"-m", "no\nsuch.gguf"}, "No such file");
    expect_refusal(command + Words{"-m", folder.path()}, "config.json");
  }
}

TEST_F(Commands, Inspect) {
  const std::string model = kGolden + "qwen4exp.gguf";
  EXPECT_THAT(output_of({"inspect", model}), ContainsRegex("architecture +qwen4exp\n.*experts +[0-9]+ of"));
  EXPECT_THAT(output_of({"inspect", model, "--metadata"}), ContainsRegex("general.architecture +\"qwen4exp\"\n"));
  EXPECT_THAT(output_of({"inspect", kGolden + "formats.gguf", "--tensors"}), ContainsRegex("IQ1_M +IQ1_M +256 x "));
}

TEST_F(Commands, Tokenize) {
  const Words tokenize = {"tokenize", "-m", kChatModel};
  EXPECT_EQ(output_of(tokenize + Words{"-p", "!the<|im_end|>"}), "0 83 256 290\n");
  EXPECT_EQ(output_of(tokenize + Words{"-p", "!the", "--pieces"}), "      0 \"!\"\n     83 \"t\"\n    256 \"he\"\n");
  EXPECT_EQ(output_of(tokenize + Words{"-p", "<|im_end|>", "--count"}), "1\n");
  EXPECT_NE(output_of(tokenize + Words{"-p", "<|im_end|>", "--count", "--no-parse-special"}), "1\n");
  EXPECT_EQ(output_of(tokenize + Words{"--count"}, "!\r\n"), "2\n");
  EXPECT_EQ(output_of(tokenize + Words{"--count", "--verbatim"}, "!\r\n\xFF"), "4\n");
}

TEST_F(Commands, LogitsAreThoseOfTransformersInNumPysFormat) {
  const Array expected = read_npy(kGolden + "qwen3.logits.npy");
  expect_near(logits_of(kChatModel, kGolden + "qwen3.tokens"), expected);
  expect_near(logits_of(kChatModel, kGolden + "qwen3.tokens", kReference + Words{"--window", "3"}), expected);
}

TEST_F(Commands, BadTokensLeaveAnEarlierFileAlone) {
  const Words logits = {"logits", "-m", kChatModel, "--tokens", "-", "--out", save("kept.npy", "earlier")};
  expect_refusal(logits, "\"2,\"", "1 2, 3");
  expect_refusal(logits, "99999999999", "99999999999");
  expect_refusal(logits, "vocabulary", "1 5000");
  expect_refusal(logits, "no token ids", " \r\n");
  expect_refusal(logits + Words{"--window", "65"}, "--window", "1");
  EXPECT_EQ(contents_of(folder / "kept.npy"), "earlier");
  EXPECT_FALSE(std::filesystem::exists(folder / "kept.npy.partial"));
}

TEST_F(Commands, PerplexityScoresTheSecondHalfOfAChunk) {
  const std::string text = "The columns of the cliff formed as the lava cooled and cracked.";
  const std::string ids = output_of({"tokenize", "-m", kChatModel, "-p", text});
  std::istringstream stream(ids);
  const std::vector<size_t> tokens(std::istream_iterator<size_t>(stream), {});
  const std::vector<float> logits = logits_of(kChatModel, save("ids", ids)).values;
  const size_t width = logits.size() / tokens.size();
  double sum = 0;
  for (size_t position = 8; position < 15; ++position) {
    double total = 0;
    for (size_t token = 0; token < width; ++token) total += std::exp(logits[position * width + token]);
    sum += std::log(total) - logits[position * width + tokens.at(position + 1)];
  }
  const Words perplexity = Words{"perplexity", "-m", kChatModel, "-p", text} + kReference;
  const std::string line = output_of(perplexity + Words{"-c", "16", "--chunks", "1"});
  EXPECT_NEAR(std::log(std::stod(line.substr(line.find(' ')))), sum / 7, 1e-4);
  EXPECT_THAT(output_of(perplexity + Words{"-c", "16"}), HasSubstr("14 tokens in 2 chunks"));
  expect_refusal(perplexity, "one chunk needs 512");
}

TEST_F(Commands, ACheckpointIsConvertedOrImported) {
  const std::string checkpoint = "tests/data/checkpoints/qwen35";
  output_of({"convert", checkpoint, "-o", folder / "model.gguf", "--type", "f32"});
  expect_near(logits_of(folder / "model.gguf", checkpoint + ".tokens"), read_npy(checkpoint + ".logits.npy"));
  EXPECT_THAT(output_of({"inspect", checkpoint}), ContainsRegex("/cache/.*Q8_0"));
  expect_refusal({"convert", checkpoint, "-o", folder / "no/model.gguf"}, "No such file");
  expect_refusal({"convert", checkpoint, "-o", folder / "model.gguf", "--type", "Q4_K"}, "Q8_0");
}

TEST_F(Commands, SynthWritesAShrunkPreset) {
  const std::string path = folder / "synthetic.gguf";
  output_of({"synth", "qwen3-30b-a3b", "-o", path, "--layers", "1", "--experts", "9", "--type", "iq1_s"});
  EXPECT_THAT(output_of({"inspect", path}), ContainsRegex("layers +1,.* of 9 for each token.*IQ1_S"));
  expect_refusal({"synth", "gpt", "-o", path}, "35b-a3b-q4_k");
}

TEST_F(Commands, BenchModelNamesItsRows) {
  const Words bench = Words{"bench", "model", "--json", "-n", "3", "-r", "2"} + kOneThread;
  const json report = json::parse(output_of(bench + Words{"-m", kChatModel, "-p", "5,40", "-d", "0,100"}));
  EXPECT_THAT(field_of_rows(report, "name"),
              ElementsAre("prompt/qwen3/t5", "prompt/qwen3/t40", "decode/qwen3", "decode/qwen3/depth100"));
  const json& row = report["results"][1];
  EXPECT_NEAR(row["us"].get<double>() * row["tokens_per_s"].get<double>(), 40e6, 1);

  const Words preset = {"qwen3-30b-a3b", "--layers", "1", "--experts", "8", "--type", "Q2_0", "-p", "0"};
  EXPECT_THAT(field_of_rows(json::parse(output_of(bench + preset)), "name"),
              ElementsAre("decode/qwen3-30b-a3b-1layers-8experts-Q2_0"));
  expect_refusal(bench + Words{kChatModel, "--layers", "1"}, "not a file");

  const Words drafts = {"--drafts", "0,3", "-p", "0"};
  EXPECT_THAT(
      field_of_rows(json::parse(output_of(bench + drafts + Words{"-m", "tests/data/checkpoints/qwen4exp"})), "name"),
      ElementsAre(testing::StartsWith("decode/"), ContainsRegex("^speculate/.*/drafts3$")));
  expect_refusal(bench + drafts + Words{kChatModel}, "MTP layer");
}

TEST_F(Commands, BenchModelProfilesEachRow) {
  const Words bench = {"bench", "model", "--json", "-n", "1", "-r", "1", "-p", "20", "--profile", "-m", kChatModel};
  const json report = json::parse(output_of(bench + kOneThread));
  ASSERT_EQ(report["results"].size(), 2);
  for (const json& row : report["results"]) {
    const json& stages = row.at("details");
    EXPECT_EQ(stages.front()["name"], "embed");
    EXPECT_EQ(stages.back()["name"], "all stages");
    double total_us = 0;
    for (const json& stage : stages) total_us += stage["us"].get<double>();
    EXPECT_NEAR(stages.back()["us"].get<double>() / total_us, 0.5, 1e-9);
    EXPECT_NEAR(stages[1]["gb_per_s"].get<double>() / stages[1]["percent_of_limit"].get<double>(),
                report["limit_gb_per_s"].get<double>() / 100, 1e-9);
  }
}

TEST_F(Commands, BenchKernelsSelectsRowsByPrefixOrName) {
  const Words list = Words{"bench", "kernels", "--list"} + kOneThread + Words{"--only"};
  EXPECT_EQ(output_of(list + Words{"matvec/Q5_1", "experts/Q2_0+Q2_0/t2", "matmul/q5_1/2560x10240/t7"}),
            "matvec/Q5_1/2560x10240/t1\nmatvec/Q5_1/2560x10240/t4\nmatvec/Q5_1/2560x10240/t8\n"
            "matmul/Q5_1/2560x10240/t7\nexperts/Q2_0+Q2_0/t2\n");
  EXPECT_EQ(output_of(list + Words{"experts/Q8_0+Q8_0/t65/skewed"}), "experts/Q8_0+Q8_0/t65/skewed\n");
  expect_refusal(list + Words{"experts/Q8_0+Q8_0/2of8/32x32/t65/skewed"}, "at least 80 experts");
  expect_refusal(list + Words{"dequantize/Q4_K/256x10"}, "only a GPU");
  EXPECT_THAT(output_of({"bench", "kernels", "--list", "--device", "cuda", "--only", "dequantize/IQ1_M"}),
              HasSubstr("dequantize/IQ1_M/10240x324\n"));
  expect_refusal(list + Words{"matvec/Q4_K/640x10/t1"}, "multiple of 256");
  expect_refusal(list + Words{"matvec/Q4_K/256x10/t65"}, "--list");
  expect_refusal(list + Words{"experts/Q8_0+Q8_0/5of4/32x32/t1"}, "--list");
  expect_refusal(list + Words{"matmul/F32/1048576x1048576/t1"}, "2^30");
}

TEST_F(Commands, BenchKernelsHashesDependOnTheRowAlone) {
  const Words bench = Words{"bench", "kernels", "--json", "--device", "cpu", "--only"};
  Words rows = {"matvec/Q4_K/256x33/t3",
                "matmul/F16/64x48/t70",
                "experts/IQ3_S+Q2_0/3of7/256x64/t2",
                "experts/IQ3_S+Q2_0/3of7/256x64/t70",
                "experts/Q8_0+Q8_0/16of80/32x32/t70",
                "experts/Q8_0+Q8_0/16of80/32x32/t70/skewed"};
  const json report = json::parse(output_of(bench + rows + Words{"-t", "1"}));
  EXPECT_EQ(field_of_rows(report, "name"), rows);
  Words hashes = field_of_rows(report, "hash");
  EXPECT_EQ(std::set(hashes.begin(), hashes.end()).size(), rows.size());

  std::ranges::reverse(rows);
  std::ranges::reverse(hashes);
  EXPECT_EQ(field_of_rows(json::parse(output_of(bench + rows + Words{"-t", "2"})), "hash"), hashes);
}

}  // namespace
}  // namespace basalt
