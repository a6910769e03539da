// The geometry and formats of published models.

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>
#include <utility>

#include "base/fail.h"
#include "model/geometry.h"
#include "model/synth.h"

namespace basalt {
namespace model {
namespace {

using enum Type;

// Writes the keys of one architecture in the types that llama.cpp reads, with the options' overrides.
class RecipeWriter {
 public:
  RecipeWriter(std::string_view architecture, const SynthOptions& options, int num_layers)
      : architecture_(architecture),
        options_(options),
        num_layers_(options.num_layers != 0 ? options.num_layers : num_layers) {
    recipe_.metadata.set("general.architecture", architecture);
    recipe_.metadata.set("general.name", str("{} (synthetic)", options.preset));
    recipe_.metadata.set("tokenizer.ggml.model", "none");
    recipe_.metadata.set("general.sampling.temp", 1.0F);
    recipe_.metadata.set("general.sampling.top_p", 0.95F);
    recipe_.metadata.set("general.sampling.top_k", 20);
    set("attention.layer_norm_rms_epsilon", 1e-6F);
    counts({{"block_count", num_layers_}});
  }

  int num_layers() const { return num_layers_; }

  template <class T>
  void set(std::string_view key, const T& value) {
    recipe_.metadata.set(str("{}.{}", architecture_, key), value);
  }

  void counts(std::initializer_list<std::pair<std::string_view, int>> values) {
    for (const auto& [key, value] : values) set(key, static_cast<uint32_t>(value));
  }

  void attention(int width, int num_heads, int num_kv_heads, int head_width) {
    counts({{"embedding_length", width},
            {"attention.head_count", num_heads},
            {"attention.head_count_kv", num_kv_heads},
            {"attention.key_length", head_width},
            {"attention.value_length", head_width}});
  }

  void experts(int count, int per_token, int width) {
    counts({{"expert_count", options_.num_experts != 0 ? options_.num_experts : count},
            {"expert_used_count", per_token},
            {"expert_feed_forward_length", width}});
  }

  // What the Qwen3 models share.
  void qwen3() {
    if (options_.draft_layer) fail("the preset {} has no MTP layer", options_.preset);
    counts({{"vocab_size", 151936}, {"context_length", 40960}});
    set("rope.freq_base", 1e6F);
  }

  // What Qwen3.5 and its successors share.
  void hybrid(int num_value_heads, int shared_width) {
    if (options_.draft_layer) counts({{"block_count", num_layers_ + 1}, {"nextn_predict_layers", 1}});
    counts({{"vocab_size", 248320},
            {"context_length", 262144},
            {"full_attention_interval", 4},
            {"rope.dimension_count", 64},
            {"ssm.conv_kernel", 4},
            {"ssm.state_size", 128},
            {"ssm.group_count", 16},
            {"ssm.time_step_rank", num_value_heads},
            {"ssm.inner_size", num_value_heads * 128},
            {"expert_shared_feed_forward_length", shared_width}});
    set("rope.freq_base", 1e7F);
    set("rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0});
  }

  Recipe finish(Type default_type, std::vector<FormatMix> mixes) {
    recipe_.default_type = options_.type.value_or(default_type);
    recipe_.mixes = std::move(mixes);
    for (FormatMix& mix : recipe_.mixes) {
      for (FormatMix::Share& share : mix.shares) {
        if (options_.type && type_info(share.type).block_size > 1) share.type = *options_.type;
      }
    }
    return std::move(recipe_);
  }

 private:
  std::string_view architecture_;
  const SynthOptions& options_;
  int num_layers_;
  Recipe recipe_;
};

// The real table has 20 million rows for each head. This one is cut to 1 GB, which still defeats every cache.
void add_ngram_table(RecipeWriter& writer) {
  constexpr int kNumHeads = 16;
  constexpr uint64_t kRowsPerHead = 690'001;
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> offsets;
  for (uint64_t offset = 0; sizes.size() < kNumHeads; offset += sizes.back()) {
    sizes.push_back(kRowsPerHead + 2 * sizes.size());
    offsets.push_back(offset);
  }
  writer.counts({{"embedding_length_per_layer_input", 160},
                 {"ple.ngram_size", 3},
                 {"ple.heads_per_ngram", kNumHeads / 2},
                 {"ple.conv_kernel", 4},
                 {"ple.eos_token_id", 248044}});
  writer.set("ple.layers", std::vector<int32_t>{std::min(1, writer.num_layers() - 1)});
  writer.set("ple.layer_multipliers", std::vector<uint64_t>{23703573157769, 20109073645365, 8052911324071});
  writer.set("ple.head_vocab_sizes", sizes);
  writer.set("ple.head_offsets", offsets);
}

// Qwen3.8-Flash-Next.
Recipe flash_next(const SynthOptions& options, Type default_type, std::vector<FormatMix> mixes) {
  RecipeWriter writer("qwen4exp", options, 48);
  writer.attention(2560, 24, 2, 256);
  writer.hybrid(48, 640);
  writer.experts(512, 10, 640);
  writer.counts({{"hyper_connection.count", 4},
                 {"hyper_connection.low_rank", 320},
                 {"attention.indexer.head_count", 4},
                 {"attention.indexer.key_length", 128},
                 {"attention.indexer.top_k", 2048}});
  std::vector<int32_t> block_sizes(writer.num_layers());
  for (size_t layer = 3; layer < block_sizes.size(); layer += 4) block_sizes[layer] = 4;
  writer.set("attention.compress_ratios", block_sizes);
  add_ngram_table(writer);

  Recipe recipe = writer.finish(default_type, std::move(mixes));
  recipe.mixes.insert(recipe.mixes.begin(), {{"per_layer_token_embd"}, {{kIQ4_NL}}});
  // Unsloth's side file.
  recipe.draft_mixes = {
      {{"ffn_gate_inp", "ffn_gate_inp_shexp"}, {{kF32}}}, {{"q_proj", "k_proj"}, {{kBF16}}}, {{""}, {{kQ8_0}}}};
  return recipe;
}

// In all of ISTA-DASLab's packs, mixers, routers and the small projections are BF16.
Recipe ista_pack(const SynthOptions& options, std::vector<FormatMix> mixes) {
  mixes.push_back({{"ple_conv1d"}, {{kF16}}});
  mixes.push_back(
      {{"_down", "_up", "_inject", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta", "_proj", "ple_value"},
       {{kBF16}}});
  return flash_next(options, kBF16, std::move(mixes));
}

Recipe flash_next_q2_0(const SynthOptions& options) {
  return ista_pack(options,
                   {
                       {{"_exps", "ple_key"}, {{kQ2_0}}},
                       {{"attn_qkv"}, {{kQ3_K, 18}, {kIQ4_XS, 13}, {kQ4_K, 4}, {kQ2_0, 1}}},
                       {{"attn_gate"}, {{kQ3_K, 25}, {kIQ4_XS, 4}, {kQ2_0, 4}, {kQ4_K, 3}}},
                       {{"ssm_out"}, {{kIQ4_XS, 17}, {kQ4_K, 11}, {kQ3_K, 3}, {kQ5_K, 3}, {kQ6_K, 2}}},
                       {{"attn_q"}, {{kQ3_K, 6}, {kIQ4_XS, 4}, {kQ2_0, 2}}},
                       {{"attn_k"}, {{kIQ4_XS, 4}, {kQ3_K, 3}, {kQ4_K, 2}, {kQ5_K, 2}, {kQ6_K, 1}}},
                       {{"attn_v"}, {{kIQ4_XS, 3}, {kQ5_K, 3}, {kQ6_K, 3}, {kQ4_K, 2}, {kQ3_K, 1}}},
                       {{"attn_output"}, {{kQ4_K, 4}, {kQ5_K, 4}, {kQ6_K, 4}}},
                       {{"ffn_gate_shexp"}, {{kQ2_0, 21}, {kQ3_K, 13}, {kQ4_K, 6}, {kIQ4_XS, 6}, {kQ5_K}, {kQ6_K}}},
                       {{"ffn_up_shexp"}, {{kQ3_K, 21}, {kQ2_0, 13}, {kQ4_K, 6}, {kIQ4_XS, 5}, {kQ5_K, 2}, {kQ6_K}}},
                       {{"ffn_down_shexp"}, {{kQ2_0, 16}, {kQ4_0, 16}, {kQ5_0, 7}, {kIQ4_NL, 7}, {kQ8_0, 2}}},
                       {{"output"}, {{kQ5_K}}},
                       {{"token_embd"}, {{kQ3_K}}},
                   });
}

Recipe flash_next_iq3_s(const SynthOptions& options) {
  return ista_pack(options,
                   {
                       {{"ffn_gate_exps", "ffn_up_exps"}, {{kIQ2_S, 20}, {kIQ3_XXS, 17}, {kIQ3_S, 10}, {kIQ4_XS, 1}}},
                       {{"ffn_down_exps"}, {{kIQ4_NL, 39}, {kQ2_0, 9}}},
                       {{"attn_qkv"}, {{kQ6_K, 22}, {kQ5_K, 10}, {kQ4_K, 2}, {kIQ4_XS, 2}}},
                       {{"attn_gate"}, {{kQ6_K, 14}, {kQ4_K, 10}, {kIQ4_XS, 8}, {kQ5_K, 4}}},
                       {{"ssm_out"}, {{kQ6_K, 29}, {kQ5_K, 4}, {kQ4_K, 3}}},
                       {{"attn_q"}, {{kQ6_K, 5}, {kQ5_K, 3}, {kIQ4_XS, 3}, {kQ4_K, 1}}},
                       {{"attn_k"}, {{kQ6_K, 11}, {kIQ4_XS, 1}}},
                       {{"attn_v"}, {{kQ6_K, 10}, {kQ5_K, 2}}},
                       {{"attn_output"}, {{kQ6_K, 11}, {kQ4_K, 1}}},
                       {{"ffn_gate_shexp"}, {{kQ4_K, 16}, {kIQ4_XS, 15}, {kQ6_K, 13}, {kQ5_K, 4}}},
                       {{"ffn_up_shexp"}, {{kQ4_K, 14}, {kQ6_K, 13}, {kIQ4_XS, 13}, {kQ5_K, 8}}},
                       {{"ffn_down_shexp"}, {{kIQ4_NL, 47}, {kQ8_0, 1}}},
                       {{"ple_key"}, {{kBF16}}},
                       {{"output"}, {{kQ6_K}}},
                       {{"token_embd"}, {{kIQ4_XS}}},
                   });
}

// The first upload of Unsloth's UD-IQ4_XS, whose dense matrices are Q8_0.
Recipe flash_next_ud_iq4_xs(const SynthOptions& options) {
  return flash_next(options, kQ8_0,
                    {
                        {{"ffn_gate_exps", "ffn_up_exps"}, {{kIQ3_S, 47}, {kIQ4_XS, 1}}},
                        {{"ffn_down_exps"}, {{kIQ4_NL, 43}, {kQ8_0, 5}}},
                        {{"_inject", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta"}, {{kF32}}},
                        {{"_proj"}, {{kBF16}}},
                        {{"attn_output"}, {{kQ8_0}}},
                        {{"output"}, {{kQ6_K}}},
                    });
}

// Q4_K, with more bits for the head and the experts' down matrices.
Recipe finish_q4_k(RecipeWriter& writer) {
  return writer.finish(kQ4_K, {
                                  {{"attn_output"}, {{kQ4_K}}},
                                  {{"output"}, {{kQ6_K}}},
                                  {{"ffn_down_exps"}, {{kQ5_K}}},
                                  {{"ffn_gate_inp", "ffn_gate_inp_shexp"}, {{kF32}}},
                              });
}

Recipe qwen36_35b_a3b(const SynthOptions& options) {
  RecipeWriter writer("qwen35moe", options, 40);
  writer.attention(2048, 16, 2, 256);
  writer.hybrid(32, 512);
  writer.experts(256, 8, 512);
  return finish_q4_k(writer);
}

Recipe qwen3_30b_a3b(const SynthOptions& options) {
  RecipeWriter writer("qwen3moe", options, 48);
  writer.attention(2048, 32, 4, 128);
  writer.qwen3();
  writer.experts(128, 8, 768);
  return finish_q4_k(writer);
}

Recipe qwen3_8b(const SynthOptions& options) {
  if (options.num_experts != 0) fail("the preset {} has no experts", options.preset);
  RecipeWriter writer("qwen3", options, 36);
  writer.attention(4096, 32, 8, 128);
  writer.qwen3();
  writer.counts({{"feed_forward_length", 12288}});
  return finish_q4_k(writer);
}

struct Preset {
  std::string_view name;
  Recipe (*recipe)(const SynthOptions&);
};

constexpr std::array<Preset, 6> kPresets = {{
    {"flash-next-q2_0", flash_next_q2_0},
    {"flash-next-iq3_s", flash_next_iq3_s},
    {"flash-next-ud-iq4_xs", flash_next_ud_iq4_xs},
    {"35b-a3b-q4_k", qwen36_35b_a3b},
    {"qwen3-30b-a3b", qwen3_30b_a3b},
    {"qwen3-8b", qwen3_8b},
}};

}  // namespace

Recipe preset_recipe(const SynthOptions& options) {
  if (options.num_layers < 0 || options.num_layers > kMaxLayers) {
    fail("a model has 1 to {} layers, not {}", kMaxLayers, options.num_layers);
  }
  std::string known;
  for (const Preset& preset : kPresets) {
    if (preset.name == options.preset) return preset.recipe(options);
    known += str("{}{}", known.empty() ? "" : ", ", preset.name);
  }
  fail("there is no preset {}; these exist: {}", gguf::quote(options.preset), known);
}

}  // namespace model

std::vector<std::string_view> synth_presets() {
  std::vector<std::string_view> names(model::kPresets.size());
  std::ranges::transform(model::kPresets, names.begin(), &model::Preset::name);
  return names;
}

}  // namespace basalt
