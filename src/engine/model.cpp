#include <algorithm>
#include <functional>
#include <utility>

#include "base/fail.h"
#include "engine/model_parts.h"
#include "engine/sampling.h"
#include "gguf/writer.h"
#include "model/draft_file.h"
#include "model/synth.h"

namespace basalt {
namespace {

std::vector<ModelInfo::Format> count_formats(const gguf::Model& file) {
  std::vector<ModelInfo::Format> formats;
  for (const TypeInfo& type : all_types()) {
    ModelInfo::Format format{type.name};
    for (const gguf::Tensor& tensor : file.tensors()) {
      if (tensor.view.type != type.type) continue;
      ++format.num_tensors;
      format.size_bytes += tensor.view.size_bytes();
    }
    if (format.num_tensors > 0) formats.push_back(format);
  }
  std::ranges::sort(formats, std::greater{}, &ModelInfo::Format::size_bytes);
  return formats;
}

ModelInfo describe(const model::Checkpoint& checkpoint) {
  const gguf::Model& file = checkpoint.file();
  const model::Geometry& geometry = checkpoint.geometry();
  int64_t num_parameters = 0;
  for (const gguf::Tensor& tensor : file.tensors()) {
    num_parameters += tensor.view.columns * tensor.view.rows * tensor.view.count;
  }
  return {
      .name = std::string(file.metadata().string("general.name", "")),
      .architecture = std::string(geometry.architecture.name),
      .num_layers = static_cast<int>(geometry.layers.size()),
      .num_attention_layers =
          static_cast<int>(std::ranges::count(geometry.layers, false, &model::LayerGeometry::recurrent)),
      .width = geometry.width,
      .vocabulary_size = geometry.vocabulary_size,
      .trained_context = geometry.trained_context,
      .num_experts = geometry.num_experts,
      .experts_per_token = geometry.experts_per_token,
      .num_parameters = num_parameters,
      .size_bytes = file.size_bytes(),
      .bytes_per_token = checkpoint.bytes_per_token(),
      .formats = count_formats(file),
      .has_chat_template = ChatTemplate::is_in(file.metadata()),
      .has_draft_layer = geometry.draft.has_value(),
  };
}

}  // namespace

Model::Parts::Parts(gguf::Model file) : checkpoint(std::move(file)), info(describe(checkpoint)) {}

Model::Model(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

Model Model::open(const std::string& path, const std::string& draft_path) {
  gguf::Model file = gguf::Model::open(path);
  std::shared_ptr<Parts> parts;
  try {
    parts = std::make_shared<Parts>(std::move(file));
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }

  const auto with_draft = [&](const std::string& side_path) {
    const gguf::Model side = gguf::Model::open(side_path);
    try {
      return Model(std::make_shared<Parts>(model::join_draft_file(parts->checkpoint.file(), side)));
    } catch (const Error& error) {
      fail("the draft file {} does not fit the model: {}", side_path, error.what());
    }
  };
  if (!draft_path.empty()) return with_draft(draft_path);
  if (parts->info.has_draft_layer || !parts->checkpoint.geometry().architecture.hybrid) return Model(parts);
  for (const std::string& side_path : model::find_draft_files(path)) {
    try {
      return with_draft(side_path);
    } catch (const Error& error) {
      if (parts->draft_refusal.empty()) parts->draft_refusal = error.what();
    }
  }
  return Model(parts);
}

Model Model::synthesize(const SynthOptions& options) {
  return Model(std::make_shared<Parts>(model::synthesize(model::preset_recipe(options))));
}

void Model::save(const std::string& path) const { gguf::write(path, parts_->checkpoint.file()); }

const ModelInfo& Model::info() const { return parts_->info; }

Sampling Model::default_sampling() const { return read_sampling(parts_->metadata()); }

std::vector<int32_t> Model::tokenize(std::string_view text, bool parse_special) const {
  return parts_->tokenizer.get(parts_->metadata()).encode(text, {.add_bos = true, .parse_special = parse_special});
}

std::vector<int32_t> Model::tokenize_chat(std::span<const ChatMessage> messages, const ChatOptions& options) const {
  const Tokenizer& tokenizer = parts_->tokenizer.get(parts_->metadata());
  return parts_->chat_template.get(parts_->metadata(), tokenizer).encode(messages, options);
}

}  // namespace basalt
