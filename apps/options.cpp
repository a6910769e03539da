#include "options.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/fail.h"
#include "console.h"
#include "formats/tensor.h"

namespace basalt::app {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::array kDeviceNames = {"auto", "cpu", "cuda", "reference"};  // In the order of Device.

}  // namespace

void ModelOptions::declare(Command command, const std::string& path_help) {
  const Option local = command.option("-m,--model,model", "PATH", path, path_help);
  command.option("--hf-repo", "REPO[:QUANT]", repository, "A Hugging Face repository, downloaded on first use")
      .excludes(local);
}

std::string ModelOptions::resolve() const {
  if (repository) return hub::fetch_model(*repository, hub::Settings::from_environment(), show_hub_progress);
  if (!path) fail("name a model with -m PATH or -hf REPO");
  std::error_code unreadable;
  if (!std::filesystem::is_directory(*path, unreadable)) return *path;
  return hub::import_checkpoint(*path, Type::kQ8_0, hub::Settings::from_environment(), show_hub_progress);
}

void DeviceOptions::declare(Command command) {
  command.section("DEVICE");
  command.option("--device", "NAME", name, "Where to compute").one_of({kDeviceNames.begin(), kDeviceNames.end()});
  command.option("-t,--threads", "N", num_threads, "CPU threads; by default one for each core").between(0, kMaxThreads);
}

void DeviceOptions::declare_for_engine(Command command) {
  declare(command);
  command.option("--cache-type", "TYPE", cache_type, "The format of cached keys and values").one_of({"F16", "Q8_0"});
}

Device DeviceOptions::device() const {
  return static_cast<Device>(std::ranges::find(kDeviceNames, name) - kDeviceNames.begin());
}

Engine DeviceOptions::load(const Model& model, int context, bool draft_layer) const {
  const auto on_progress = [](size_t loaded, size_t total) { show_progress("Loading", loaded, total, format_bytes); };
  return Engine(model, {device(), num_threads, context, type_from_name(cache_type).value_or(Type::kF16), note,
                        on_progress, draft_layer});
}

void SamplingOptions::declare(Command command) {
  command.section("SAMPLING (the model's file may set other defaults)");
  const Sampling defaults;
  const auto add = [&](const std::string& names, auto& value, const char* help, auto fallback) {
    command.option(names, str("N [{}]", fallback), value, help);
  };
  add("--temp,--temperature", temperature, "Randomness; 0 always takes the most likely token", defaults.temperature);
  add("--top-k", top_k, "Keep this many tokens; 0 keeps all", defaults.top_k);
  add("--top-p", top_p, "Keep the fewest tokens that have this probability together", defaults.top_p);
  add("--min-p", min_p, "Keep tokens with this share of the best one's probability", defaults.min_p);
  add("--repeat-penalty", repeat_penalty, "Weaken tokens already in the reply by this factor", defaults.repeat_penalty);
  add("--presence-penalty", presence_penalty, "Subtract this from their logits", defaults.presence_penalty);
  add("--frequency-penalty", frequency_penalty, "Subtract this for each time they occur", defaults.frequency_penalty);
  add("-s,--seed", seed, "The same seed gives the same reply; -1 draws a new one", -1);
}

Sampling SamplingOptions::over(Sampling defaults) const {
  return {temperature.value_or(defaults.temperature),
          top_k.value_or(defaults.top_k),
          top_p.value_or(defaults.top_p),
          min_p.value_or(defaults.min_p),
          repeat_penalty.value_or(defaults.repeat_penalty),
          presence_penalty.value_or(defaults.presence_penalty),
          frequency_penalty.value_or(defaults.frequency_penalty),
          seed.value_or(-1) == -1 ? defaults.seed : static_cast<uint64_t>(*seed)};
}

void PresetOptions::declare(Command command) {
  std::vector<std::string> types;
  for (const TypeInfo& info : all_types()) types.emplace_back(info.name);
  command.section("CHANGES TO A PRESET");
  command.option("--layers", "N", num_layers, "Keep this many layers").between(1, 1024);
  command.option("--experts", "N", num_experts, "Keep this many experts in each layer").between(1, 1024);
  command.option("--type", "TYPE", type, "The format of all quantized matrices").one_of(types);
}

std::string PresetOptions::suffix() const {
  return (num_layers > 0 ? str("-{}layers", num_layers) : "") +
         (num_experts > 0 ? str("-{}experts", num_experts) : "") + (type.empty() ? "" : "-" + type);
}

Model PresetOptions::synthesize(const std::string& preset, bool draft_layer) const {
  return Model::synthesize({preset, num_layers, num_experts, type_from_name(type), draft_layer});
}

std::vector<std::string> preset_names() {
  const std::vector<std::string_view> names = synth_presets();
  return {names.begin(), names.end()};
}

void show_hub_progress(const hub::Progress& progress) {
  show_progress(str("{} {}", progress.activity, progress.file), progress.done_bytes, progress.total_bytes,
                format_bytes);
}

}  // namespace basalt::app
