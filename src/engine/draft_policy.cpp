#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace basalt {
namespace {

constexpr double kMargin = 1.02;  // A gain of less is not worth the risk of a wrong estimate.
constexpr double kMemoryPerStep = 0.997;
constexpr double kLearningRate = 0.3;
constexpr double kLargestSurprise = 0.5;  // In the logarithm of a ratio of times.
constexpr double kLeastSlope = 0.01;
constexpr int kLongestRun = 256;
// Each new size of window takes a GPU several steps' time to compile.
constexpr std::array kCounts = {1, 2, 3, 4, 5, 7, 11, 15};

}  // namespace

DraftPlan DraftPolicy::choose(std::span<const double> host_chances, int max_guesses) const {
  DraftPlan best;
  if (run_length_ >= longest_run_) return best;
  double best_speed = kMargin;
  const auto weigh = [&](DraftPlan::Source source, int most, auto next_chance) {
    double all_right = 1;
    double num_tokens = 1;
    for (DraftPlan plan{source, 1}; plan.count <= most; ++plan.count) {
      all_right *= next_chance(plan.count - 1);
      num_tokens += all_right;
      if (!std::ranges::binary_search(kCounts, plan.count) || num_tokens / cost(plan) <= best_speed) continue;
      best = plan;
      best_speed = num_tokens / cost(plan);
    }
  };
  // A depth that has not been tried is expected to do as well as the one before.
  weigh(DraftPlan::kLayer, max_guesses,
        [this, chance = kPriorChance](int i) mutable { return chance = guess_rates_.at(i).chance(chance); });
  weigh(DraftPlan::kHost, static_cast<int>(host_chances.size()), [&](int i) { return host_chances[i]; });
  return best;
}

void DraftPolicy::record(DraftPlan plan, int num_accepted, std::optional<double> seconds) {
  for (Rate& rate : guess_rates_) rate.fade(kMemoryPerStep);
  for (int i = 0; plan.source == DraftPlan::kLayer && i < plan.count && i <= num_accepted; ++i) {
    guess_rates_.at(i).record(i < num_accepted);
  }

  if (plan.count == 0 && run_length_ >= longest_run_) longest_run_ = std::min(2 * longest_run_, kLongestRun);
  run_length_ = plan.count == 0 ? 0 : run_length_ + 1;
  for (size_t i = 0; i < slopes_.size() && plan.count == 0; ++i) {
    if (slopes_.at(i) > kPriorSlopes.at(i))
      slopes_.at(i) = std::lerp(kPriorSlopes.at(i), slopes_.at(i), kMemoryPerStep);
  }
  const bool is_timed = seconds > 0;
  if (last_ && is_timed && last_->plan != plan) learn_slopes(*last_, {plan, *seconds});
  last_ = is_timed ? std::optional(Timing{plan, *seconds}) : std::nullopt;
}

// One step of normalized least mean squares.
void DraftPolicy::learn_slopes(const Timing& before, const Timing& after) {
  const double surprise = std::clamp(std::log(after.seconds / before.seconds * cost(before.plan) / cost(after.plan)),
                                     -kLargestSurprise, kLargestSurprise);
  std::array<double, 2> gradient = {};
  gradient.at(after.plan.source) += after.plan.count / cost(after.plan);
  gradient.at(before.plan.source) -= before.plan.count / cost(before.plan);
  const double squares = 1 + gradient[0] * gradient[0] + gradient[1] * gradient[1];
  for (size_t i = 0; i < slopes_.size(); ++i) {
    slopes_.at(i) = std::max(slopes_.at(i) + kLearningRate * surprise * gradient.at(i) / squares, kLeastSlope);
  }
}

}  // namespace basalt
