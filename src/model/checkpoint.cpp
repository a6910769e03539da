#include "model/checkpoint.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/fail.h"

namespace basalt::model {
namespace {

using Role = TensorSpec::Role;
using Specs = std::map<std::string, TensorSpec, std::less<>>;

constexpr int kMaxVocabularySize = 1 << 21;

// Converters may join two matrices that read one input, by appending rows; for experts, within each expert.
struct Merge {
  std::string_view name;
  std::string_view first;
  std::string_view second;
  bool may_be_padded = false;
};

constexpr std::array<Merge, 5> kMerges = {{
    {"hc_attn_down_inject", "hc_attn_down", "hc_attn_inject", true},
    {"hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject", true},
    {"attn_qkv_gate", "attn_qkv", "attn_gate"},
    {"ssm_beta_alpha", "ssm_beta", "ssm_alpha"},
    {"ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"},
}};

struct Refusal {
  std::string_view tensor_suffix;
  std::string_view feature;
};

constexpr std::array<Refusal, 4> kRefusals = {{
    {".bias", "biases"},
    {"attn_qkv.weight", "a fused projection of queries, keys and values"},
    {"rope_factors_long.weight", "LongRoPE"},
    {"rope_factors_short.weight", "LongRoPE"},
}};

int64_t dimension(const std::vector<int64_t>& shape, size_t axis) { return axis < shape.size() ? shape[axis] : 1; }

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t length : shape) text += str("{}{}", text.empty() ? "" : ", ", length);
  return str("[{}]", text);
}

void check_shape(const gguf::Tensor& tensor, const std::vector<int64_t>& shape, bool more_rows_allowed) {
  const TensorView& view = tensor.view;
  const bool rows_fit = more_rows_allowed ? view.rows >= dimension(shape, 1) : view.rows == dimension(shape, 1);
  if (view.columns != shape[0] || !rows_fit || view.count != dimension(shape, 2)) {
    fail("the tensor {} has the shape {}, but the model's keys call for {}", tensor.name, shape_text(tensor.shape),
         shape_text(shape));
  }
}

// Sorts a file's tensors into those that the geometry declares.
class Matcher {
 public:
  explicit Matcher(const Geometry& geometry) : geometry_(geometry) {
    for (const TensorSpec& spec : list_tensors(geometry)) wanted_.emplace(spec.name, spec);
  }

  void take(const gguf::Tensor& tensor) {
    if (const auto spec = wanted_.find(tensor.name); spec != wanted_.end()) {
      check_shape(tensor, spec->second.shape, spec->second.role == Role::kHost);
      store(spec, tensor.view, tensor.view.rows);
    } else if (!take_merged(tensor) && !is_draft(tensor.name)) {
      refuse(tensor.name);
    }
  }

  Checkpoint::Tensors finish() {
    if (!wanted_.empty()) fail("the model lacks the tensor {}", wanted_.begin()->first);
    return std::move(found_);
  }

 private:
  void store(Specs::iterator spec, const TensorView& view, int64_t stride_rows) {
    found_[spec->first] = {spec->second.role, view, stride_rows};
    wanted_.erase(spec);
  }

  bool take_merged(const gguf::Tensor& tensor) {
    for (const Merge& merge : kMerges) {
      const std::string suffix = str("{}.weight", merge.name);
      if (!tensor.name.ends_with(suffix)) continue;
      const std::string prefix = tensor.name.substr(0, tensor.name.size() - suffix.size());
      const auto first = wanted_.find(str("{}{}.weight", prefix, merge.first));
      const auto second = wanted_.find(str("{}{}.weight", prefix, merge.second));
      if (first == wanted_.end() || second == wanted_.end()) continue;

      std::vector<int64_t> shape = first->second.shape;
      if (shape.size() == 1) shape.push_back(1);
      shape[1] += dimension(second->second.shape, 1);
      check_shape(tensor, shape, merge.may_be_padded);
      TensorView part = tensor.view;
      for (const auto& spec : {first, second}) {
        part.rows = dimension(spec->second.shape, 1);
        store(spec, part, tensor.view.rows);
        part.data = part.row(part.rows);
      }
      return true;
    }
    return false;
  }

  bool is_draft(std::string_view name) const {
    constexpr std::string_view kPrefix = "blk.";
    if (!name.starts_with(kPrefix)) return false;
    size_t block = 0;
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), block);
    return block >= geometry_.layers.size() && block < geometry_.layers.size() + geometry_.num_draft_layers;
  }

  // To ignore a tensor would be to compute something other than the model.
  [[noreturn]] void refuse(std::string_view name) const {
    const std::string_view architecture = geometry_.architecture.name;
    for (const Refusal& refusal : kRefusals) {
      if (name.ends_with(refusal.tensor_suffix) && !geometry_.architecture.hybrid) {
        fail("{} models with {} are not supported (the file has {})", architecture, refusal.feature, gguf::quote(name));
      }
    }
    fail("the tensor {} has no place in the {} model that the file's keys describe", gguf::quote(name), architecture);
  }

  const Geometry& geometry_;
  Specs wanted_;
  Checkpoint::Tensors found_;
};

// The mixers that read all streams at once take them one by one, so no block of weights may span two.
void check_stream_blocks(const Geometry& geometry, const Checkpoint::Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    const TypeInfo& type = type_info(tensor.view.type);
    const bool reads_streams = name.ends_with("_down.weight") || name.ends_with("_inject.weight");
    if (reads_streams && geometry.width % type.block_size != 0) {
      fail("the tensor {} is {}, whose blocks do not divide the model's width of {}", name, type.name, geometry.width);
    }
  }
}

bool holds_draft_layer(const gguf::Model& file, const Geometry& geometry) {
  return geometry.architecture.hybrid && geometry.num_draft_layers > 0 &&
         file.find(geometry.draft_name("nextn.eh_proj.weight")) != nullptr;
}

// Published files describe the MTP block wrongly in their keys, or not at all, so its tensors decide.
DraftGeometry read_draft(const gguf::Model& file, const Geometry& geometry) {
  const auto find = [&](std::string_view stem) { return file.find(geometry.draft_name(str("{}.weight", stem))); };
  DraftGeometry draft = geometry.usual_draft();
  if (find("indexer.k_proj") == nullptr) draft.layer.block_size = 0;
  if (const gguf::Tensor* router = find("ffn_gate_inp"); router != nullptr && geometry.architecture.experts) {
    draft.num_experts =
        static_cast<int>(std::clamp<int64_t>(router->view.rows, geometry.experts_per_token, kMaxExperts));
  }
  draft.has_embedding = find("nextn.embed_tokens") != nullptr;
  draft.has_head_norm = find("nextn.shared_head_norm") != nullptr;
  draft.has_head = find("nextn.shared_head_head") != nullptr;
  return draft;
}

}  // namespace

Checkpoint::Checkpoint(gguf::Model file) : file_(std::move(file)), geometry_(read_geometry(file_.metadata())) {
  const auto is_trunk = [](const gguf::Tensor& tensor) { return tensor.name.starts_with("blk.0."); };
  if (geometry_.num_draft_layers > 0 && std::ranges::none_of(file_.tensors(), is_trunk)) {
    fail("the file holds only the MTP layer of a model; open the model's main file");
  }
  const int64_t vocabulary_size = file_.tensor(kEmbeddingName).view.rows;
  if (vocabulary_size > kMaxVocabularySize) {
    fail("the vocabulary has {} tokens, and the limit is {}", vocabulary_size, kMaxVocabularySize);
  }
  geometry_.vocabulary_size = static_cast<int>(vocabulary_size);
  geometry_.tied_head = file_.find(kHeadName) == nullptr;
  geometry_.rope.has_divisors = file_.find(kRopeDivisorsName) != nullptr;
  if (holds_draft_layer(file_, geometry_)) geometry_.draft = read_draft(file_, geometry_);

  Matcher matcher(geometry_);
  for (const gguf::Tensor& tensor : file_.tensors()) matcher.take(tensor);
  tensors_ = matcher.finish();
  if (geometry_.architecture.hyper_connections) check_stream_blocks(geometry_, tensors_);
}

Checkpoint Checkpoint::without_draft_layer() const {
  Checkpoint rest = *this;
  rest.geometry_.draft.reset();
  std::erase_if(rest.tensors_, [&](const auto& entry) { return entry.first.starts_with(geometry_.draft_name("")); });
  return rest;
}

bool Checkpoint::lacks_draft_layer() const {
  return geometry_.num_draft_layers > 0 && !holds_draft_layer(file_, geometry_);
}

size_t Checkpoint::bytes_per_token() const {
  size_t total = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.role == Role::kEmbedding || tensor.role == Role::kHost) continue;
    if (name.starts_with(geometry_.draft_name(""))) continue;
    TensorView read = tensor.view;
    if (tensor.role == Role::kExperts) read.count = geometry_.experts_per_token;
    total += read.size_bytes();
  }
  return total;
}

}  // namespace basalt::model
