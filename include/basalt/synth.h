#pragma once

// Models with the geometry and formats of real ones and seeded random weights. They are for timing: their text is
// meaningless.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "basalt/type.h"

namespace basalt {

struct SynthOptions {
  std::string preset;
  int num_layers = 0;   // 0 keeps the preset's.
  int num_experts = 0;  // 0 keeps the preset's.
  // Replaces the preset's quantized formats. An n-gram table, and a matrix whose rows cannot hold its blocks, get
  // IQ4_NL.
  std::optional<Type> type = {};
  bool draft_layer = false;  // Adds an MTP layer, to a preset whose model has one.
};

std::vector<std::string_view> synth_presets();

}  // namespace basalt
