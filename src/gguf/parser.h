#pragma once

#include <string_view>
#include <vector>

#include "gguf/model.h"

namespace basalt::gguf {

struct Contents {
  Metadata metadata;
  std::vector<Tensor> tensors;  // They point into the file, and do not overlap.
};

// Reads the header of one file, which may be anything at all. The errors do not name the file.
Contents parse(std::string_view file);

}  // namespace basalt::gguf
