#pragma once

#include <string_view>
#include <vector>

#include "basalt/synth.h"
#include "gguf/model.h"

namespace basalt::model {

// The formats of one kind of tensor, such as every layer's attn_qkv, and how many tensors have each.
struct FormatMix {
  struct Share {
    Type type = Type::kF32;
    int count = 1;
  };

  std::vector<std::string_view> suffixes;  // Of names without ".weight". Each suffix gets the whole mix.
  std::vector<Share> shares;
};

struct Recipe {
  gguf::Metadata metadata;  // It includes the key vocab_size.
  // The first that matches a tensor counts. Other matrices get `default_type`, and gains and taps F32.
  std::vector<FormatMix> mixes;
  Type default_type = Type::kF32;
  std::vector<FormatMix> draft_mixes = {};  // In the MTP layer they come before the others.
};

// Throws for an unknown preset.
Recipe preset_recipe(const SynthOptions& options);

// Names, formats and shapes, with no data.
std::vector<gguf::Tensor> list_synthetic_tensors(const Recipe& recipe);

// The tensors are views at different offsets into one pool of random blocks for each format, so the model takes the
// time and memory of its few largest tensors. Back ends repack them, after which they share nothing.
gguf::Model synthesize(const Recipe& recipe);

}  // namespace basalt::model
