#pragma once

// From the JSON files of a checkpoint to GGUF metadata, with llama.cpp's keys and types. What the engine would compute
// differently from transformers is refused, by the name of its setting.

#include <filesystem>

#include "gguf/metadata.h"
#include "hub/import/checkpoint.h"
#include "hub/json.h"

namespace basalt::hub {

class Config {
 public:
  explicit Config(const std::filesystem::path& folder);

  // A setting of the text model, which a multimodal checkpoint nests.
  Json operator[](std::string_view key) const { return root_["text_config"][key].otherwise(root_[key]); }

  bool is_head_tied() const;

  // All the keys of the architecture, but for those of the n-gram table.
  gguf::Metadata metadata(bool has_draft_layer) const;
  // Those keys, if there is a table. Some of their values are stored as tensors.
  void add_ngram_keys(const Safetensors& weights, gguf::Metadata& metadata) const;
  // Llama 3's divisors of the rotation frequencies; empty for other models.
  std::vector<float> rope_divisors() const;

 private:
  class Keys;

  Json rope(std::string_view key) const;
  std::string_view rope_type() const;
  double rope_base() const;
  uint32_t head_width() const;
  void add_rope(Keys& keys) const;
  void add_experts(Keys& keys) const;
  void add_hybrid(Keys& keys, uint32_t num_blocks) const;

  Json root_;
  std::string_view architecture_;
};

// Adds the vocabulary, the chat template and the sampling defaults.
void add_tokenizer(const std::filesystem::path& folder, const Config& config, gguf::Metadata& metadata);

}  // namespace basalt::hub
