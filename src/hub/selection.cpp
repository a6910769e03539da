#include "hub/selection.h"

#include <algorithm>

#include "base/fail.h"
#include "gguf/layout.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool is_side_file(std::string_view path) {
  const std::string name = lower_case(path.substr(path.rfind('/') + 1));
  return contains(name, "mmproj") || contains(name, "imatrix") || name.starts_with("mtp-") ||
         name.starts_with("dflash-") || name.starts_with("eagle3-") || name.starts_with("dspark-");
}

// With one separator around every word, so that F16 is not found in BF16, nor Q4_K in Q4_K_M.
std::string as_words(std::string_view text) {
  std::string words = str("-{}-", lower_case(text));
  std::ranges::replace_if(words, [](char letter) { return letter == '.' || letter == '/'; }, '-');
  return words;
}

std::string find_quant(std::span<const std::string> models, std::string_view quant) {
  // The shortest match has the least beside the word: Q4_K_M before UD-Q4_K_M.
  std::string shortest;
  for (const std::string& model : models) {
    if (contains(as_words(model), as_words(quant)) && (shortest.empty() || model.size() < shortest.size())) {
      shortest = model;
    }
  }
  return shortest;
}

}  // namespace

std::vector<std::string> gguf_models(std::span<const std::string> paths) {
  std::vector<std::string> models;
  for (const std::string& path : paths) {
    const auto shard = gguf::ShardName::parse(path);
    if (path.ends_with(".gguf") && !is_side_file(path) && (!shard || shard->index == 0)) models.push_back(path);
  }
  return models;
}

std::string choose_model(std::span<const std::string> models, std::string_view quant) {
  if (!quant.empty() || models.empty()) return find_quant(models, quant);
  std::string chosen = find_quant(models, kPreferredQuant);
  if (chosen.empty()) chosen = find_quant(models, "Q8_0");
  return chosen.empty() ? models.front() : chosen;
}

std::vector<std::string> parts_of(const std::string& model) {
  auto shard = gguf::ShardName::parse(model);
  if (!shard) return {model};
  std::vector<std::string> parts;
  for (; shard->index < shard->count; ++shard->index) parts.push_back(shard->path());
  return parts;
}

std::string list_quants(std::span<const std::string> models) {
  std::string list;
  for (const std::string& model : models) {
    const auto shard = gguf::ShardName::parse(model);
    const std::string stem = shard ? shard->stem : model.substr(0, model.rfind('.'));
    const std::string word = stem.substr(stem.find_last_of("-./") + 1);
    list += str("{}{}{}", list.empty() ? "" : ", ", stem.ends_with("-UD-" + word) ? "UD-" : "", word);
  }
  return list;
}

}  // namespace basalt::hub
