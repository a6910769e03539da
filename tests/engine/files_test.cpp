// The ways in which one model can be stored, files that must be refused, and the memory plan.

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "backends/backends.h"
#include "backends/host/host_backend.h"
#include "base/fail.h"
#include "engine/loaded_model.h"
#include "engine/memory_plan.h"
#include "engine/support.h"
#include "gguf/writer.h"
#include "model/loader.h"

namespace basalt::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct Outcome {
  std::vector<float> logits;
  std::vector<std::string> notices;
};

Outcome outcome_of(const Model& model, size_t num_tokens = 6) {
  Outcome outcome;
  Engine engine(model, {.device = Device::kReference,
                        .on_notice = [&](std::string_view line) { outcome.notices.emplace_back(line); }});
  outcome.logits = logits_of(engine, golden_tokens(model.info().architecture, num_tokens));
  return outcome;
}

TEST(Files, ASplitModelOpensByAnyPartAndNamesABadOne) {
  const EditedModel edited("qwen4exp");
  const size_t num_tensors = edited.file().tensors().size();
  gguf::write(edited.path("m.gguf"), edited.file(), {0, 20, num_tensors - 20});
  const auto part = [&](int number) { return edited.path(str("m-0000{}-of-00003.gguf", number)); };
  const std::vector<float> whole = outcome_of(edited.open()).logits;
  EXPECT_EQ(outcome_of(Model::open(part(1))).logits, whole);
  EXPECT_EQ(outcome_of(Model::open(part(2))).logits, whole);

  const auto refusal = [&] { return error_of([&] { Model::open(part(1)); }); };
  std::filesystem::resize_file(part(3), std::filesystem::file_size(part(3)) - 1000);
  EXPECT_THAT(refusal(), AllOf(HasSubstr(part(3)), testing::ContainsRegex("cut short|truncated")));
  std::ofstream(part(3)) << "version https://git-lfs.github.com/spec/v1\n";
  EXPECT_THAT(refusal(), AllOf(HasSubstr(part(3)), HasSubstr("LFS")));
  std::filesystem::remove(part(3));
  EXPECT_THAT(refusal(), AllOf(HasSubstr(part(3)), HasSubstr("missing")));
}

TEST(Files, AnMtpBlockChangesNoLogitAndItsAbsenceIsNoticed) {
  for (const std::string architecture : {"qwen35moe", "qwen4exp"}) {
    EditedModel edited(architecture);
    const Model plain = edited.open();
    const Outcome expected = outcome_of(plain);
    EXPECT_THAT(expected.notices, IsEmpty());

    const int num_layers = plain.info().num_layers;
    edited.metadata().set(architecture + ".block_count", num_layers + 1);
    edited.metadata().set(architecture + ".nextn_predict_layers", 1);
    const Outcome announced = outcome_of(edited.open());
    EXPECT_EQ(announced.logits, expected.logits);
    EXPECT_THAT(announced.notices, ElementsAre(HasSubstr("MTP is unavailable")));

    const gguf::Model trunk = edited.file();
    const gguf::Model draft = gguf::Model::open(golden_path(architecture, ".draft.gguf"));
    for (const auto& [name, shape, view] : draft.tensors())
      edited.put(name, view.type, shape, {view.data, view.size_bytes()});
    EXPECT_TRUE(edited.open().info().has_draft_layer);
    EXPECT_EQ(edited.open().info().bytes_per_token, plain.info().bytes_per_token);
    const Outcome present = outcome_of(edited.open());
    EXPECT_EQ(present.logits, expected.logits);
    EXPECT_THAT(present.notices, IsEmpty());

    for (const gguf::Tensor& tensor : trunk.tensors()) {
      if (tensor.name.starts_with("blk.")) edited.remove(tensor.name);
    }
    EXPECT_THAT(error_of([&] { edited.open(); }), HasSubstr("only the MTP layer"));
  }
}

// Replaces two tensors of a layer by one that holds the rows of both, as float32.
void merge(EditedModel& edited, int layer, const char* merged, std::array<const char*, 2> parts, int padding_rows = 0) {
  const auto name = [&](const char* stem) { return str("blk.{}.{}.weight", layer, stem); };
  const TensorView first = edited.file().tensor(name(parts[0])).view;
  std::vector<float> values;
  for (int64_t index = 0; index < first.count; ++index) {
    for (const char* part : parts) {
      const TensorView& view = edited.file().tensor(name(part)).view;
      values.resize(values.size() + view.columns * view.rows);
      decode(view.type, view.row(index * view.rows), std::span(values).last(view.columns * view.rows));
    }
  }
  values.resize(values.size() + padding_rows * first.columns);
  for (const char* part : parts) edited.remove(name(part));
  edited.put(name(merged), {first.columns, std::ssize(values) / first.columns / first.count, first.count}, values);
}

TEST(Files, MergedTensorsGiveTheSameLogits) {
  EditedModel edited("qwen4exp");
  const std::vector<float> expected = outcome_of(edited.open()).logits;
  merge(edited, 0, "hc_attn_down_inject", {"hc_attn_down", "hc_attn_inject"});
  merge(edited, 1, "hc_ffn_down_inject", {"hc_ffn_down", "hc_ffn_inject"}, 28);
  merge(edited, 0, "attn_qkv_gate", {"attn_qkv", "attn_gate"});
  merge(edited, 1, "ssm_beta_alpha", {"ssm_beta", "ssm_alpha"});
  merge(edited, 1, "ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"});
  EXPECT_EQ(outcome_of(edited.open()).logits, expected);
}

TEST(Files, MergedExpertsGiveTheSameLogitsFromTheMappedFile) {
  EditedModel edited("qwen35moe");
  merge(edited, 1, "ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"});
  const model::Checkpoint checkpoint(edited.file());
  const auto backend = make_cpu_backend(2);
  const Tokens tokens = golden_tokens("qwen35moe", 8);
  const auto logits = [&](Backend::Use experts) {
    LoadedModel loaded(checkpoint, make_cpu_backend(2), 256, experts);
    Sequence& sequence = loaded.add({256, 256});
    sequence.read(tokens, Phase::kDecode);
    return loaded.logits(sequence, static_cast<int>(tokens.size()));
  };
  EXPECT_EQ(logits(Backend::Use::kMapped), logits(Backend::Use::kProduct));
  EXPECT_LT(model::LoadedWeights::size_bytes(checkpoint, *backend, Backend::Use::kMapped),
            model::LoadedWeights::size_bytes(checkpoint, *backend, Backend::Use::kProduct));
}

TEST(Files, WhatIsWrongOrUnsupportedIsNamed) {
  const auto refusal = [](const std::function<void(EditedModel&)>& edit) {
    EditedModel edited("llama");
    edit(edited);
    return error_of([&] { edited.open(); });
  };
  const auto with_tensor = [&](const char* name) {
    return refusal([&](EditedModel& edited) { edited.put(name, {32}, std::vector<float>(32)); });
  };
  const auto with_key = [&](const char* key, auto value) {
    return refusal([&](EditedModel& edited) { edited.metadata().set(key, value); });
  };
  EXPECT_THAT(with_tensor("blk.0.attn_q.bias"), HasSubstr("biases"));
  EXPECT_THAT(with_tensor("blk.0.attn_qkv.weight"), HasSubstr("fused"));
  EXPECT_THAT(with_tensor("rope_factors_long.weight"), HasSubstr("LongRoPE"));
  EXPECT_THAT(with_tensor("blk.99.attn_norm.weight"), HasSubstr("\"blk.99.attn_norm.weight\" has no place"));
  EXPECT_THAT(with_tensor("blk.0.attn_k.weight"), HasSubstr("blk.0.attn_k.weight has the shape [32]"));
  EXPECT_THAT(with_key("llama.expert_count", 8), HasSubstr("Mixtral"));
  EXPECT_THAT(with_key("general.architecture", "gemma3"), AllOf(HasSubstr("gemma3"), HasSubstr("qwen4exp")));
  EXPECT_THAT(with_key("llama.attention.key_length", 80), HasSubstr("key_length is 80, but must be 64, 128 or 256"));
  EXPECT_THAT(refusal([](EditedModel& edited) { edited.remove("blk.0.ffn_up.weight"); }),
              AllOf(HasSubstr("model.gguf"), HasSubstr("lacks the tensor blk.0.ffn_up.weight")));
}

TEST(Files, AnyValueOfAKeyIsRefusedOrRuns) {
  EditedModel edited("qwen4exp");
  const gguf::Metadata original = edited.metadata();
  int num_refused = 0;
  int num_run = 0;
  for (const auto& [key, value] : original.entries()) {
    if (!key.starts_with("qwen4exp.")) continue;
    for (const int64_t number : std::array<int64_t, 7>{-1, 0, 1, 3, 512, INT32_MAX, INT64_MAX}) {
      if (value.is_array) {
        edited.metadata().set(key, std::vector(value.count, number));
      } else {
        edited.metadata().set(key, number);
      }
      if (error_of([&] { const model::Checkpoint checkpoint(edited.file()); }) == "no error") {
        EXPECT_NO_THROW(outcome_of(edited.open(), 1)) << key << " = " << number;
        ++num_run;
      } else {
        ++num_refused;
      }
    }
    edited.metadata().set(key, value);
  }
  EXPECT_GT(num_run, 10);
  EXPECT_GT(num_refused, 150);
}

TEST(Files, AModelWithoutAUsableTokenizerStillGivesLogits) {
  EditedModel edited("llama");
  const std::vector<float> expected = outcome_of(edited.open()).logits;
  edited.metadata().set("tokenizer.ggml.model", "llama");
  const Model model = edited.open();
  EXPECT_EQ(outcome_of(model).logits, expected);
  EXPECT_THAT(error_of([&] { model.tokenize("Hello"); }), HasSubstr("SentencePiece"));
  const Reply reply = Engine(model, {Device::kReference}).generate(Tokens{1}, {.max_tokens = 3});
  EXPECT_EQ(reply.tokens.size(), 3);
  EXPECT_EQ(reply.text, "");
}

TEST(Files, ProgressReachesTheTotalAndCountsATiedHeadOnce) {
  const Model model = Model::open(golden_path("qwen35"));
  std::vector<size_t> steps;
  const Engine engine(model, {.device = Device::kReference, .on_progress = [&](size_t loaded, size_t total) {
                                EXPECT_EQ(total, model.info().size_bytes);
                                steps.push_back(loaded);
                              }});
  EXPECT_TRUE(std::ranges::is_sorted(steps));
  EXPECT_EQ(steps.back(), model.info().size_bytes);
}

// A device with a given amount of free memory, for planning only.
struct SmallDevice : HostBackend {
  size_t free_bytes = SIZE_MAX;

  std::string description() const override { return "the small device"; }
  size_t available_bytes() const override { return free_bytes; }
  size_t matrix_bytes(const TensorView& tensor, Use /*use*/) const override { return tensor.size_bytes(); }
  Matrix load(const TensorView& /*tensor*/, Use /*use*/) override { return {}; }
  std::unique_ptr<Program> compile(const Step& /*step*/, std::vector<Operation> /*operations*/) override { return {}; }
};

TEST(MemoryPlan, ShrinksTheChunkThenADefaultContextAndThenRefuses) {
  EditedModel edited("qwen3");
  edited.metadata().set("qwen3.context_length", 262144);
  const model::Checkpoint checkpoint(edited.file());
  SmallDevice device;
  const auto plan = [&](int context) { return plan_memory(checkpoint, device, {context, 8192}); };
  const auto shrink_until = [&](const std::function<bool()>& is_reached) {
    for (device.free_bytes = size_t{1} << 32; !is_reached();) device.free_bytes -= device.free_bytes / 16;
  };
  EXPECT_THAT(plan(0), testing::FieldsAre(32768, 8192, Type::kF16));
  EXPECT_THAT(plan(100), testing::FieldsAre(100, 100, Type::kF16));

  shrink_until([&] { return plan(0).chunk < 8192; });
  EXPECT_EQ(plan(0).context, 32768);
  shrink_until([&] { return plan(0).context < 32768; });
  EXPECT_LE(Sequence::size_bytes(checkpoint.geometry(), device, plan(0)), device.free_bytes);
  EXPECT_THAT(error_of([&] { plan(32768); }),
              testing::ContainsRegex("needs .* MB .* MB is free on the small device; lower the context"));
  device.free_bytes = 1000;
  EXPECT_THAT(error_of([&] { plan(0); }), HasSubstr("smaller model"));
}

}  // namespace
}  // namespace basalt::test
