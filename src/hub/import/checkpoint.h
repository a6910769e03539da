#pragma once

// A model as transformers saves it: a folder of JSON files and safetensors.

#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/files.h"

namespace basalt::hub {

inline constexpr std::string_view kSingleWeightFile = "model.safetensors";
inline constexpr std::string_view kWeightIndexFile = "model.safetensors.index.json";
// All else that the import reads. Only the first two must be there.
inline constexpr std::array<std::string_view, 7> kDescriptionFiles = {
    "config.json",         "tokenizer.json",     "tokenizer_config.json", "generation_config.json",
    "chat_template.jinja", "chat_template.json", kWeightIndexFile};

// The names of the safetensors files that the folder should hold.
std::vector<std::string> weight_files(const std::filesystem::path& folder);

// The folder's own name, or for a snapshot in the cache its repository's.
std::string checkpoint_name(const std::filesystem::path& folder);

struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape;  // The fastest dimension first, without those of length 1.
  std::span<const std::byte> bytes;
};

// The tensors of all the weight files, mapped.
class Safetensors {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  explicit Safetensors(const std::filesystem::path& folder);

  const Tensors& tensors() const { return tensors_; }
  // Takes what has been read out of resident memory.
  void release_pages() const;

 private:
  void add_file(const std::string& path);

  std::vector<std::unique_ptr<gguf::MappedFile>> files_;
  Tensors tensors_;
};

}  // namespace basalt::hub
