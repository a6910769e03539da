#include "bench/tuner.h"

#include <set>

#include "base/fail.h"

namespace basalt::app {
namespace {

constexpr double kLeastGain = 0.01;  // Less is noise.

using Setting = std::vector<int>;  // A value for each knob.

void turn_to(std::span<const Knob> knobs, const Setting& setting) {
  for (size_t i = 0; i < knobs.size(); ++i) *knobs[i].value = setting[i];
}

std::string describe(std::span<const Knob> knobs, const Setting& setting, const Setting& defaults) {
  std::string text;
  for (size_t i = 0; i < knobs.size(); ++i) {
    if (setting[i] != defaults[i]) text += str("{}{}={}", text.empty() ? "" : " ", knobs[i].name, setting[i]);
  }
  return text.empty() ? "defaults" : text;
}

}  // namespace

Tuned tune(std::span<const Knob> knobs, const Trial& defaults, const std::function<Trial()>& run) {
  Setting start;
  for (const Knob& knob : knobs) start.push_back(*knob.value);
  Setting best = start;
  Trial best_trial = defaults;
  std::set<Setting> tried = {start};

  for (size_t num_tried = 0; num_tried < tried.size();) {
    num_tried = tried.size();
    for (size_t i = 0; i < knobs.size(); ++i) {
      for (const int choice : knobs[i].choices) {
        Setting setting = best;
        setting[i] = choice;
        if (!tried.insert(setting).second) continue;
        turn_to(knobs, setting);
        const Trial trial = run();
        turn_to(knobs, start);
        if (trial.hash != defaults.hash) {
          fail("{} changes the output's hash from {} to {}", describe(knobs, setting, start), defaults.hash,
               trial.hash);
        }
        if (trial.seconds < best_trial.seconds * (1 - kLeastGain)) {
          best = setting;
          best_trial = trial;
        }
      }
    }
  }
  return {best_trial, describe(knobs, best, start)};
}

}  // namespace basalt::app
