#include <algorithm>
#include <filesystem>

#include "base/fail.h"
#include "base/portable.h"
#include "base/timing.h"
#include "bench/limit.h"
#include "bench/report.h"
#include "commands.h"
#include "options.h"

namespace basalt::app {
namespace {

constexpr int kShortPrompt = 16;  // What decoding follows at depth 0.
constexpr int kWarmUpPrompt = 512;
constexpr int kWarmUpSteps = 8;

struct Arguments {
  ModelOptions model;
  std::vector<int> prompt_sizes = {512};
  int num_steps = 128;
  std::vector<int> depths = {0};
  int repetitions = 5;
  bool profile = false;
  bool json = false;
  PresetOptions changes;
  DeviceOptions device;
  SamplingOptions sampling;
};

struct Subject {
  Model model;
  std::string name;  // A changed preset has a name of its own, so that it cannot pass for the whole one.
};

Subject open_subject(const Arguments& arguments) {
  const std::vector<std::string> presets = preset_names();
  if (const auto preset = std::ranges::find(presets, arguments.model.path); preset != presets.end()) {
    return {arguments.changes.synthesize(*preset), *preset + arguments.changes.suffix()};
  }
  if (!arguments.changes.suffix().empty()) fail("--layers, --experts and --type change a preset, not a file");
  const std::string path = arguments.model.resolve();
  return {Model::open(path), std::filesystem::path(path).stem()};
}

// A row for each kind of stage, and one for their sum.
std::vector<Row> stage_rows(std::vector<StageProfile> stages, const Limit& limit) {
  StageProfile sum = {"all stages"};
  for (const StageProfile& stage : stages) {
    sum.count += stage.count;
    sum.seconds += stage.seconds;
    sum.size_bytes += stage.size_bytes;
    sum.num_flops += stage.num_flops;
  }
  stages.push_back(sum);
  std::vector<Row> rows;
  for (const auto& [name, count, seconds, size_bytes, num_flops] : stages) {
    std::vector<Figure> figures = {{"count", "x", static_cast<double>(count)},
                                   {"us_each", "us", seconds / count * 1e6},
                                   {"mb", "MB", static_cast<double>(size_bytes) / 1e6}};
    std::ranges::copy(limit.compare(static_cast<double>(size_bytes), seconds), std::back_inserter(figures));
    figures.push_back({"tflop_per_s", "TFLOP/s", num_flops / seconds / 1e12});
    rows.push_back({name, seconds, figures});
  }
  return rows;
}

class Timer {
 public:
  Timer(const Arguments& arguments, const Model& model, int context)
      : arguments_(arguments),
        vocabulary_size_(model.info().vocabulary_size),
        sampling_(arguments.sampling.over(model.default_sampling())),
        engine_(arguments.device.load(model, context)) {
    sampling_.seed = sampling_.seed.value_or(0);
  }

  std::string device() const { return engine_.device_description(); }
  bool on_gpu() const { return engine_.device() == Device::kCuda; }
  std::vector<StageProfile> profile_last_step() { return engine_.profile_last_step(); }

  double prompt_seconds(int num_tokens) {
    generate(std::min(num_tokens, kWarmUpPrompt), 1);
    std::vector<double> samples(arguments_.repetitions);
    for (double& sample : samples) sample = generate(num_tokens, 1).prompt_seconds;
    return median(samples);
  }

  // One reply is cut into stretches, since each repetition of a deep prompt would cost more than all the decoding.
  double step_seconds(int depth) {
    const Stopwatch stopwatch;
    std::vector<double> times;
    times.reserve(2 + kWarmUpSteps + arguments_.num_steps);
    generate(std::max(depth, kShortPrompt), 1 + kWarmUpSteps + arguments_.num_steps,
             [&](int32_t /*token*/, std::string_view /*text*/) { times.push_back(stopwatch.seconds()); });
    const int64_t num_stretches = std::min(arguments_.repetitions, arguments_.num_steps);
    std::vector<double> samples;
    for (int64_t i = 0; i < num_stretches; ++i) {
      const int64_t first = kWarmUpSteps + arguments_.num_steps * i / num_stretches;
      const int64_t last = kWarmUpSteps + arguments_.num_steps * (i + 1) / num_stretches;
      samples.push_back((times.at(last) - times.at(first)) / static_cast<double>(last - first));
    }
    return median(samples);
  }

 private:
  Reply generate(int prompt_size, int reply_size, std::function<void(int32_t, std::string_view)> on_token = {}) {
    std::vector<int32_t> prompt(prompt_size);
    for (int i = 0; i < prompt_size; ++i) prompt[i] = static_cast<int32_t>(mix_bits(i) % vocabulary_size_);
    engine_.reset();
    return engine_.generate(
        prompt,
        {.max_tokens = reply_size, .sampling = sampling_, .ignore_stop = true, .on_token = std::move(on_token)});
  }

  const Arguments& arguments_;
  int vocabulary_size_;
  Sampling sampling_;
  Engine engine_;
};

void bench_model(const Arguments& arguments) {
  int context = std::ranges::max(arguments.prompt_sizes) + 1;
  if (arguments.num_steps > 0) {
    const int depth = std::max(std::ranges::max(arguments.depths), kShortPrompt);
    context = std::max(context, depth + 1 + kWarmUpSteps + arguments.num_steps);
  }
  if (context == 1) fail("with -p 0 and -n 0 there is nothing to time");

  const auto [model, name] = open_subject(arguments);
  const Stopwatch loading;
  Timer timer(arguments, model, context);
  std::vector<Figure> figures = {{"load_s", "s to load", loading.seconds()},
                                 {"weights_gb", "GB of weights", static_cast<double>(model.info().size_bytes) / 1e9}};
  std::optional<Limit> limit;
  if (arguments.profile) figures.push_back(limit.emplace(timer.on_gpu(), arguments.device.num_threads).figure());
  Report report(arguments.json, timer.device(), figures);
  const auto add = [&](Row row) {
    if (limit) row.details = stage_rows(timer.profile_last_step(), *limit);
    report.add(row);
  };
  for (const int size : arguments.prompt_sizes) {
    if (size == 0) continue;
    const double seconds = timer.prompt_seconds(size);
    add({str("prompt/{}/t{}", name, size), seconds, {{"tokens_per_s", "tokens/s", size / seconds}}});
  }
  for (const int depth : arguments.num_steps > 0 ? arguments.depths : std::vector<int>()) {
    const double seconds = timer.step_seconds(depth);
    add({depth > 0 ? str("decode/{}/depth{}", name, depth) : "decode/" + name,
         seconds,
         {{"tokens_per_s", "tokens/s", 1 / seconds},
          {"gb_per_s", "GB/s", static_cast<double>(model.info().bytes_per_token) / seconds / 1e9}}});
  }
  report.finish();
}

}  // namespace

void add_bench_model(Command parent) {
  const Command command = parent.add_command("model", "Time reading prompts and decoding",
                                             "  basalt bench model -m model.gguf\n"
                                             "  basalt bench model 35b-a3b-q4_k -p 512,8192 -d 0,32768 --json\n"
                                             "  basalt bench model flash-next-iq3_s --layers 4 --experts 64");
  Arguments& arguments = command.runs(bench_model);
  std::string help = "A GGUF file, a folder of safetensors, or a preset to make in memory:";
  for (const std::string& preset : preset_names()) help += str("{} {}", help.ends_with(':') ? "" : ",", preset);
  arguments.model.declare(command, help);
  command.option("-p,--n-prompt", "N,...", arguments.prompt_sizes, "Prompt lengths; 0 for none").between(0, kMaxTokens);
  command.option("-n,--n-gen", "N", arguments.num_steps, "Tokens to decode; 0 for none").between(0, kMaxTokens);
  command.option("-d,--n-depth", "N,...", arguments.depths, "Decode after this many tokens").between(0, kMaxTokens);
  command.option("-r,--repetitions", "N", arguments.repetitions, "Samples behind each median").between(1, 1000);
  command.flag("--profile", arguments.profile, "Also time each kind of stage in the last step of each row");
  command.flag("--json", arguments.json, "Print JSON instead of a table");
  arguments.changes.declare(command);
  arguments.device.declare_for_engine(command);
  arguments.sampling.declare(command);
}

}  // namespace basalt::app
