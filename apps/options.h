#pragma once

// The options that several commands share.

#include <optional>
#include <string>
#include <vector>

#include "basalt/engine.h"
#include "command_line.h"
#include "hub/hub.h"

namespace basalt::app {

inline constexpr int kMaxTokens = 1 << 24;  // Above any context; it keeps sums of counts within an int.

// -m and -hf.
struct ModelOptions {
  std::optional<std::string> path;
  std::optional<std::string> repository;

  void declare(Command command, const std::string& path_help = "A GGUF file, or a folder of safetensors to import");

  // The GGUF file, after any download or import.
  std::string resolve() const;
  Model open() const { return Model::open(resolve()); }
};

// --device and -t, and for an engine --cache-type.
struct DeviceOptions {
  std::string name = "auto";
  int num_threads = 0;
  std::string cache_type = "F16";

  void declare(Command command);
  void declare_for_engine(Command command);

  Device device() const;
  // Shows progress and notices.
  Engine load(const Model& model, int context, bool draft_layer = false) const;
};

// Each overrides the model's default.
struct SamplingOptions {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repeat_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int64_t> seed;

  void declare(Command command);

  Sampling over(Sampling defaults) const;
};

// What shrinks or changes a synthetic preset.
struct PresetOptions {
  int num_layers = 0;
  int num_experts = 0;
  std::string type;

  void declare(Command command);

  // Such as "-4layers-Q8_0"; empty if nothing is changed.
  std::string suffix() const;
  Model synthesize(const std::string& preset, bool draft_layer) const;
};

std::vector<std::string> preset_names();

void show_hub_progress(const hub::Progress& progress);

}  // namespace basalt::app
