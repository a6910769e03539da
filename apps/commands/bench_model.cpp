#include <algorithm>
#include <atomic>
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
constexpr double kPublishedTokensPerStep = 2.37;  // Of Flash-Next with three drafts, on real text.

struct Arguments {
  ModelOptions model;
  std::vector<int> prompt_sizes = {512};
  int num_steps = 128;
  std::vector<int> depths = {0};
  std::vector<int> draft_counts = {0};
  int repetitions = 5;
  bool profile = false;
  bool json = false;
  PresetOptions changes;
  DeviceOptions device;
  SamplingOptions sampling;

  int most_drafts() const { return std::ranges::max(draft_counts); }
};

struct Subject {
  Model model;
  std::string name;  // A changed preset has a name of its own, so that it cannot pass for the whole one.
};

Subject open_subject(const Arguments& arguments) {
  const std::vector<std::string> presets = preset_names();
  if (const auto preset = std::ranges::find(presets, arguments.model.path); preset != presets.end()) {
    return {arguments.changes.synthesize(*preset, arguments.most_drafts() > 0), *preset + arguments.changes.suffix()};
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
        engine_(arguments.device.load(model, context, arguments.most_drafts() > 0)) {
    sampling_.seed = sampling_.seed.value_or(0);
    if (arguments.most_drafts() > 0 && !engine_.has_draft_layer()) fail("--drafts needs a model with an MTP layer");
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
             {.on_token = [&](int32_t /*token*/, std::string_view /*text*/) { times.push_back(stopwatch.seconds()); },
              .drafting = {0}});
    const int64_t num_stretches = std::min(arguments_.repetitions, arguments_.num_steps);
    std::vector<double> samples;
    for (int64_t i = 0; i < num_stretches; ++i) {
      const int64_t first = kWarmUpSteps + arguments_.num_steps * i / num_stretches;
      const int64_t last = kWarmUpSteps + arguments_.num_steps * (i + 1) / num_stretches;
      samples.push_back((times.at(last) - times.at(first)) / static_cast<double>(last - first));
    }
    return median(samples);
  }

  struct Speculation {
    double step_seconds;
    double tokens_per_step;
  };

  // Each reply is cancelled, since a limit of tokens would leave its last steps fewer drafts. The first only warms up.
  Speculation speculate(int depth, int num_drafts) {
    std::vector<double> seconds;
    std::vector<double> tokens;
    for (int i = 0; i <= arguments_.repetitions; ++i) {
      std::atomic<bool> is_done = false;
      int num_tokens = 0;
      const auto count = [&](int32_t /*token*/, std::string_view /*text*/) {
        is_done = ++num_tokens > arguments_.num_steps;
      };
      const Reply reply = generate(std::max(depth, kShortPrompt), std::nullopt,
                                   {.cancel = &is_done,
                                    .on_token = count,
                                    .drafting = {.max_drafts = num_drafts, .adaptive = false, .lookup = false}});
      if (i == 0) continue;
      seconds.push_back(reply.decode_seconds / reply.num_decode_steps);
      tokens.push_back(1 + static_cast<double>(reply.num_accepted_drafts) / reply.num_decode_steps);
    }
    return {median(seconds), median(tokens)};
  }

 private:
  Reply generate(int prompt_size, std::optional<int> reply_size, GenerateOptions options = {}) {
    std::vector<int32_t> prompt(prompt_size);
    for (int i = 0; i < prompt_size; ++i) prompt[i] = static_cast<int32_t>(mix_bits(i) % vocabulary_size_);
    engine_.reset();
    options.max_tokens = reply_size;
    options.sampling = sampling_;
    options.ignore_stop = true;
    return engine_.generate(prompt, options);
  }

  const Arguments& arguments_;
  int vocabulary_size_;
  Sampling sampling_;
  Engine engine_;
};

Row decode_row(Timer& timer, const Model& model, const std::string& name, int depth) {
  const double seconds = timer.step_seconds(depth);
  return {"decode/" + name,
          seconds,
          {{"tokens_per_s", "tokens/s", 1 / seconds},
           {"gb_per_s", "GB/s", static_cast<double>(model.info().bytes_per_token) / seconds / 1e9}}};
}

Row speculation_row(Timer& timer, const std::string& name, int depth, int num_drafts) {
  const auto [seconds, tokens_per_step] = timer.speculate(depth, num_drafts);
  Row row = {
      str("speculate/{}/drafts{}", name, num_drafts), seconds, {{"tokens_per_step", "tokens a step", tokens_per_step}}};
  if (num_drafts == 3) {
    row.figures.push_back({"projected_tokens_per_s", "tokens/s if 2.37 a step", kPublishedTokensPerStep / seconds});
  }
  return row;
}

void bench_model(const Arguments& arguments) {
  int context = std::ranges::max(arguments.prompt_sizes) + 1;
  if (arguments.num_steps > 0) {
    const int depth = std::max(std::ranges::max(arguments.depths), kShortPrompt);
    context = std::max(context, depth + 1 + kWarmUpSteps + arguments.num_steps + 3 * arguments.most_drafts());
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
    for (const int count : arguments.draft_counts) {
      Row row = count == 0 ? decode_row(timer, model, name, depth) : speculation_row(timer, name, depth, count);
      if (depth > 0) row.name += str("/depth{}", depth);
      add(row);
    }
  }
  report.finish();
}

}  // namespace

void add_bench_model(Command parent) {
  const Command command = parent.add_command("model", "Time reading prompts and decoding",
                                             "  basalt bench model -m model.gguf\n"
                                             "  basalt bench model 35b-a3b-q4_k -p 512,8192 -d 0,32768 --json\n"
                                             "  basalt bench model flash-next-iq3_s -p 0 --drafts 3\n"
                                             "  basalt bench model flash-next-iq3_s --layers 4 --experts 64");
  Arguments& arguments = command.runs(bench_model);
  std::string help = "A GGUF file, a folder of safetensors, or a preset to make in memory:";
  for (const std::string& preset : preset_names()) help += str("{} {}", help.ends_with(':') ? "" : ",", preset);
  arguments.model.declare(command, help);
  command.option("-p,--n-prompt", "N,...", arguments.prompt_sizes, "Prompt lengths; 0 for none").between(0, kMaxTokens);
  command.option("-n,--n-gen", "N", arguments.num_steps, "Tokens to decode; 0 for none").between(0, kMaxTokens);
  command.option("-d,--n-depth", "N,...", arguments.depths, "Decode after this many tokens").between(0, kMaxTokens);
  command.option("--drafts", "N,...", arguments.draft_counts, "Verify this many MTP drafts in each step")
      .between(0, Drafting::kMaxDrafts);
  command.option("-r,--repetitions", "N", arguments.repetitions, "Samples behind each median").between(1, 1000);
  command.flag("--profile", arguments.profile, "Also time each kind of stage in the last step of each row");
  command.flag("--json", arguments.json, "Print JSON instead of a table");
  arguments.changes.declare(command);
  arguments.device.declare_for_engine(command);
  arguments.sampling.declare(command);
}

}  // namespace basalt::app
