#pragma once

// MTP layers that are published as a side file: a GGUF file with the model's keys, and only the block after its last.

#include <string>
#include <vector>

#include "gguf/model.h"

namespace basalt::model {

// Those of `paths` that may be a model's side file: named mtp-*.gguf, in its folder or the one above, or in a folder
// MTP inside either. The most suitable comes first: Q8_0, without copies of the embedding and the head.
std::vector<std::string> choose_draft_files(const std::string& model_path, std::vector<std::string> paths);

// The same among the files on the disk.
std::vector<std::string> find_draft_files(const std::string& model_path);

// The model, as if its file held the side file's layer. Throws if their keys do not agree, naming the one that differs.
gguf::Model join_draft_file(const gguf::Model& model, const gguf::Model& draft);

}  // namespace basalt::model
