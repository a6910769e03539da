#include "hub/import/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "base/fail.h"
#include "model/geometry.h"

namespace basalt::hub {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kArchitectureOfModelType = {{
    {"qwen4_exp", "qwen4exp"},
    {"qwen3_5_moe", "qwen35moe"},
    {"qwen3_5", "qwen35"},
    {"qwen3_moe", "qwen3moe"},
    {"qwen3", "qwen3"},
    {"llama", "llama"},
}};

std::string_view find_architecture(const Json& model_type) {
  std::string known;
  for (const auto& [name, architecture] : kArchitectureOfModelType) {
    if (model_type.string() == name || model_type.string() == str("{}_text", name)) return architecture;
    known += str("{}{}", known.empty() ? "" : ", ", name);
  }
  model_type.reject(str("only these are supported: {}", known));
}

uint32_t to_count(const Json& value) {
  if (value.natural() > INT32_MAX) value.reject("that is too large");
  return static_cast<uint32_t>(value.natural());
}

// `fallback` is what transformers assumes if the setting is absent.
void require_text(const Json& setting, std::string_view fallback, std::string_view supported) {
  if (setting.string(fallback) != supported) setting.reject(str("only \"{}\" is supported", supported));
}

void require_flag(const Json& setting, bool fallback, bool supported) {
  if (setting.flag(fallback) != supported) setting.reject(str("only {} is supported", supported));
}

std::vector<uint64_t> hash_constants(const Safetensors& weights, std::string_view buffer) {
  for (const auto& [name, tensor] : weights.tensors()) {
    if (!name.ends_with(buffer) || tensor.dtype != "I64" || tensor.bytes.size() < sizeof(uint64_t)) continue;
    std::vector<uint64_t> values(tensor.bytes.size() / sizeof(uint64_t));
    std::memcpy(values.data(), tensor.bytes.data(), values.size() * sizeof(uint64_t));
    return values;
  }
  fail("the checkpoint lacks the 64-bit tensor {}", buffer);
}

}  // namespace

// Sets keys under the architecture's prefix.
class Config::Keys {
 public:
  Keys(const Config& config, gguf::Metadata& metadata) : config_(config), metadata_(metadata) {}

  template <class T>
  void set(std::string_view key, const T& value) {
    metadata_.set(str("{}.{}", config_.architecture_, key), value);
  }

  void copy(std::string_view key, std::string_view setting) { set(key, to_count(config_[setting])); }

 private:
  const Config& config_;
  gguf::Metadata& metadata_;
};

Config::Config(const std::filesystem::path& folder)
    : root_(Json::read(folder / "config.json")), architecture_(find_architecture(root_["model_type"])) {}

bool Config::is_head_tied() const {
  return root_["tie_word_embeddings"].flag(false) || root_["text_config"]["tie_word_embeddings"].flag(false);
}

gguf::Metadata Config::metadata(bool has_draft_layer) const {
  const Config& config = *this;
  if (const Json quantization = config["quantization_config"]) {
    quantization["quant_method"].reject("only checkpoints in BF16, F16 or F32 can be imported");
  }
  require_text(config["hidden_act"], "silu", "silu");
  for (const char* setting : {"attention_bias", "mlp_bias", "use_sliding_window"}) {
    require_flag(config[setting], false, false);
  }

  gguf::Metadata metadata;
  metadata.set("general.architecture", architecture_);
  Keys keys(config, metadata);
  const uint32_t num_layers = to_count(config["num_hidden_layers"]);
  if (num_layers >= model::kMaxLayers) config["num_hidden_layers"].reject("that is too large");
  const uint32_t num_blocks = num_layers + (has_draft_layer ? 1 : 0);
  keys.set("block_count", num_blocks);
  if (has_draft_layer) keys.set("nextn_predict_layers", 1U);
  keys.copy("context_length", "max_position_embeddings");
  keys.copy("embedding_length", "hidden_size");
  if (config["intermediate_size"]) keys.copy("feed_forward_length", "intermediate_size");
  keys.copy("attention.head_count", "num_attention_heads");
  keys.set("attention.head_count_kv", to_count(config["num_key_value_heads"].otherwise(config["num_attention_heads"])));
  keys.set("attention.key_length", head_width());
  keys.set("attention.value_length", head_width());
  keys.set("attention.layer_norm_rms_epsilon", static_cast<float>(config["rms_norm_eps"].real(1e-6)));
  add_rope(keys);
  if (config["moe_intermediate_size"]) add_experts(keys);
  if (config["linear_num_key_heads"]) add_hybrid(keys, num_blocks);
  return metadata;
}

uint32_t Config::head_width() const {
  const Config& config = *this;
  if (config["head_dim"] || (architecture_ != "llama" && architecture_ != "qwen3moe"))
    return to_count(config["head_dim"]);
  return to_count(config["hidden_size"]) / std::max(to_count(config["num_attention_heads"]), 1U);
}

// Before version 5, transformers spread these over rope_scaling and the top level.
Json Config::rope(std::string_view key) const {
  const Config& config = *this;
  return config["rope_scaling"][key].otherwise(config["rope_parameters"][key]).otherwise(config[key]);
}

std::string_view Config::rope_type() const { return rope("rope_type").otherwise(rope("type")).string("default"); }

double Config::rope_base() const { return rope("rope_theta").real(10000); }

void Config::add_rope(Keys& keys) const {
  const double share = rope("partial_rotary_factor").real(architecture_.starts_with("qwen35") ? 0.25 : 1);
  if (share <= 0 || share > 1) rope("partial_rotary_factor").reject("it should be a fraction");
  keys.set("rope.dimension_count", static_cast<uint32_t>(head_width() * share));
  keys.set("rope.freq_base", static_cast<float>(rope_base()));

  const std::string_view type = rope_type();
  if (type == "default" || (type == "llama3" && architecture_ == "llama")) return;
  if (type != "linear" && type != "yarn") {
    rope("rope_type").otherwise(rope("type")).reject("only default, linear, yarn and Llama's llama3 are supported");
  }
  keys.set("rope.scaling.type", type);
  keys.set("rope.scaling.factor", static_cast<float>(rope("factor").real()));
  if (type == "linear") return;
  keys.set("rope.scaling.original_context_length",
           to_count(rope("original_max_position_embeddings").otherwise(rope("max_position_embeddings"))));
  require_flag(rope("truncate"), true, true);
  // Zero stands for a setting that must be absent.
  for (const auto& [setting, usual] :
       {std::pair{"beta_fast", 32}, {"beta_slow", 1}, {"attention_factor", 0}, {"mscale", 0}}) {
    if (rope(setting).real(usual) != usual) rope(setting).reject("only YaRN's usual value is supported");
  }
}

std::vector<float> Config::rope_divisors() const {
  if (rope_type() != "llama3") return {};
  const double factor = rope("factor").real();
  const double low = rope("low_freq_factor").real(1);
  const double high = rope("high_freq_factor").real(4);
  const double context = rope("original_max_position_embeddings").real(8192);
  std::vector<float> divisors(head_width() / 2);
  for (size_t i = 0; i < divisors.size(); ++i) {
    const double wavelength = 2 * std::numbers::pi * std::pow(rope_base(), 2 * static_cast<double>(i) / head_width());
    const double kept = std::clamp((context / wavelength - low) / (high - low), 0.0, 1.0);
    divisors[i] = static_cast<float>(1 / (kept + (1 - kept) / factor));
  }
  return divisors;
}

void Config::add_experts(Keys& keys) const {
  const Config& config = *this;
  const bool has_shared_expert = architecture_ != "qwen3moe";
  require_flag(config["norm_topk_prob"], has_shared_expert, true);
  keys.set("expert_count", to_count(config["num_local_experts"].otherwise(config["num_experts"])));
  keys.copy("expert_used_count", "num_experts_per_tok");
  keys.copy("expert_feed_forward_length", "moe_intermediate_size");
  if (has_shared_expert) keys.copy("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
}

void Config::add_hybrid(Keys& keys, uint32_t num_blocks) const {
  const Config& config = *this;
  const uint32_t head_width = to_count(config["linear_key_head_dim"]);
  if (to_count(config["linear_value_head_dim"]) != head_width) {
    config["linear_value_head_dim"].reject("it must equal linear_key_head_dim");
  }
  keys.set("ssm.state_size", head_width);
  keys.copy("ssm.conv_kernel", "linear_conv_kernel_dim");
  keys.copy("ssm.group_count", "linear_num_key_heads");
  keys.copy("ssm.time_step_rank", "linear_num_value_heads");
  keys.set("ssm.inner_size", head_width * to_count(config["linear_num_value_heads"]));

  std::vector<int32_t> sections = {11, 11, 10, 0};
  const std::vector<Json> given_sections = rope("mrope_section").children();
  for (size_t i = 0; i < std::min(given_sections.size(), sections.size()); ++i) {
    sections[i] = static_cast<int32_t>(to_count(given_sections[i]));
  }
  keys.set("rope.dimension_sections", sections);

  const std::vector<Json> kinds = config["layer_types"].children();
  const uint32_t interval = config["full_attention_interval"] ? to_count(config["full_attention_interval"]) : 4;
  std::vector<bool> recurrent(to_count(config["num_hidden_layers"]));
  for (size_t i = 0; i < recurrent.size(); ++i) {
    recurrent[i] = i < kinds.size() ? kinds[i].string() == "linear_attention" : (i + 1) % std::max(interval, 1U) != 0;
  }
  recurrent.resize(num_blocks);
  keys.set("attention.recurrent_layers", recurrent);
  // Older readers know only this key.
  keys.set("full_attention_interval",
           static_cast<uint32_t>(std::ranges::find(recurrent, false) - recurrent.begin() + 1));
  if (architecture_ != "qwen4exp") return;

  require_text(config["output_gate_type"], "silu", "sigmoid");
  keys.copy("hyper_connection.count", "hc_count");
  keys.copy("hyper_connection.low_rank", "hc_lowrank");
  keys.copy("attention.indexer.head_count", "indexer_n_heads");
  keys.copy("attention.indexer.key_length", "indexer_head_dim");
  keys.copy("attention.indexer.top_k", "indexer_budget");
  std::vector<int32_t> block_sizes(num_blocks, static_cast<int32_t>(to_count(config["indexer_compress_ratio"])));
  for (size_t i = 0; i < num_blocks; ++i) block_sizes[i] *= recurrent[i] ? 0 : 1;
  keys.set("attention.compress_ratios", block_sizes);
}

void Config::add_ngram_keys(const Safetensors& weights, gguf::Metadata& metadata) const {
  const Config& config = *this;
  const std::vector<Json> layers = config["ple_layer_ids"].children();
  if (layers.empty()) return;
  if (layers.size() > 1) config["ple_layer_ids"].reject("only one layer with an n-gram table is supported");
  Keys keys(config, metadata);
  keys.set("ple.layers", std::vector{static_cast<int32_t>(to_count(layers.front())) - 1});
  keys.copy("ple.ngram_size", "ngram_size");
  keys.copy("ple.heads_per_ngram", "heads_per_ngram");
  keys.copy("ple.conv_kernel", "ple_conv_kernel_size");
  const Json eos = config["eos_token_id"];
  keys.set("ple.eos_token_id", to_count(eos.is_list() && !eos.children().empty() ? eos.children().front() : eos));
  if (config["image_token_id"]) keys.copy("ple.image_token_id", "image_token_id");

  const std::vector<uint64_t> head_sizes = hash_constants(weights, "ngram_heads_vocab_sizes");
  keys.set("ple.head_vocab_sizes", head_sizes);
  keys.set("ple.head_offsets", hash_constants(weights, "ngram_heads_offsets"));
  keys.set("ple.layer_multipliers", hash_constants(weights, "layer_multipliers"));
  const uint32_t width = to_count(config["ple_embed_dim"].otherwise(config["hidden_size"]));
  keys.set("embedding_length_per_layer_input", static_cast<uint32_t>(width / head_sizes.size()));
}

}  // namespace basalt::hub
