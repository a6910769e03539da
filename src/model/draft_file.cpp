#include "model/draft_file.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <tuple>

#include "base/fail.h"
#include "model/geometry.h"

namespace basalt::model {
namespace {

namespace fs = std::filesystem;

// The starts of keys in which a side file may differ. A pruned model, for one, has fewer experts than its MTP layer.
constexpr std::array<std::string_view, 8> kFreeKeys = {
    "block_count",
    "nextn_",
    "context_length",
    "expert_count",
    "attention.compress_ratios",
    "attention.recurrent_layers",
    "rope.scaling",
    "ple.",
};

bool is_free(std::string_view key) {
  return std::ranges::any_of(kFreeKeys, [&](std::string_view start) { return key.starts_with(start); });
}

void check_keys(const gguf::Metadata& model, const gguf::Metadata& draft, const std::string& prefix) {
  for (const auto& [key, value] : draft.entries()) {
    const auto own = model.entries().find(key);
    if (own == model.entries().end()) continue;
    if (key == "tokenizer.ggml.tokens" && value.count != own->second.count) {
      fail("its vocabulary has {} tokens, and the model's {}", value.count, own->second.count);
    }
    if (key.starts_with(prefix) && !is_free(key.substr(prefix.size())) && value.summary() != own->second.summary()) {
      fail("its key {} is {}, and the model's {}", gguf::quote(key), value.summary(), own->second.summary());
    }
  }
}

std::array<fs::path, 4> places_beside(const fs::path& model_path) {
  const fs::path folder = model_path.parent_path();
  return {folder, folder / "MTP", folder.parent_path(), folder.parent_path() / "MTP"};
}

}  // namespace

std::vector<std::string> choose_draft_files(const std::string& model_path, std::vector<std::string> paths) {
  const auto places = places_beside(model_path);
  std::erase_if(paths, [&](const fs::path& path) {
    return !path.filename().native().starts_with("mtp-") || path.extension() != ".gguf" ||
           std::ranges::find(places, path.parent_path()) == places.end();
  });
  std::ranges::sort(paths, {}, [](const std::string& path) {
    const auto lacks = [&](std::string_view word) { return path.find(word, path.rfind('/') + 1) == std::string::npos; };
    return std::tuple(lacks("Q8_0"), lacks("shared"), lacks("Q4"), path);
  });
  return paths;
}

std::vector<std::string> find_draft_files(const std::string& model_path) {
  std::error_code unreadable;
  const fs::path model = fs::absolute(model_path, unreadable).lexically_normal();
  std::vector<std::string> paths;
  for (const fs::path& place : places_beside(model)) {
    for (fs::directory_iterator entry(place, unreadable), end; entry != end; entry.increment(unreadable)) {
      paths.push_back(entry->path());
    }
  }
  return choose_draft_files(model, std::move(paths));
}

gguf::Model join_draft_file(const gguf::Model& model, const gguf::Model& draft) {
  const Geometry geometry = read_geometry(model.metadata());
  const std::string_view architecture = geometry.architecture.name;
  if (!geometry.architecture.hybrid) fail("{} models have no MTP layer", architecture);
  if (const std::string_view own = draft.metadata().string("general.architecture"); own != architecture) {
    fail("its architecture is {}, and the model's {}", gguf::quote(own), architecture);
  }

  const std::string prefix = str("{}.", architecture);
  const int64_t num_draft_layers = draft.metadata().integer(prefix + "nextn_predict_layers", 0);
  if (num_draft_layers <= 0) fail("it holds no MTP layer");
  const int64_t num_layers = std::max<int64_t>(draft.metadata().integer(prefix + "block_count"), 0) - num_draft_layers;
  if (num_layers != std::ssize(geometry.layers)) {
    fail("it follows {} layers, and the model has {}", num_layers, geometry.layers.size());
  }
  check_keys(model.metadata(), draft.metadata(), prefix);
  draft.tensor(geometry.draft_name("nextn.eh_proj.weight"));

  gguf::Model joined;
  joined.metadata() = model.metadata();
  joined.metadata().set(prefix + "block_count",
                        static_cast<uint32_t>(num_layers + std::max(geometry.num_draft_layers, 1)));
  joined.metadata().set(prefix + "nextn_predict_layers", static_cast<uint32_t>(std::max(geometry.num_draft_layers, 1)));
  for (const gguf::Model* source : {&model, &draft}) {
    joined.share_memory(*source);
    for (const gguf::Tensor& tensor : source->tensors()) {
      if (tensor.name.starts_with(geometry.draft_name("")) == (source == &draft)) joined.add(tensor, nullptr);
    }
  }
  return joined;
}

}  // namespace basalt::model
