#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "basalt/engine.h"
#include "engine/rate.h"

namespace basalt {

struct DraftPlan {
  enum Source : uint8_t {
    kLayer,  // The MTP layer, on the device. A step without drafts has this source too.
    kHost,
  };

  Source source = kLayer;
  int count = 0;

  bool operator==(const DraftPlan&) const = default;
};

// Chooses the drafts that promise the most tokens a second, from how many were accepted and what steps have cost.
//
// A step with n drafts is taken to cost 1 + n * slope plain steps, with a slope for each source. Only the ratio of
// consecutive steps is measured, so a growing context or a busy machine does not mislead it. A long run of drafts is
// broken by a plain step to compare with. What is not measured drifts back to hopeful priors, which makes it try a
// draft now and then after it has given them up.
class DraftPolicy {
 public:
  // `host_chances` has one for each draft that the host can offer: of being right if those before it are.
  DraftPlan choose(std::span<const double> host_chances, int max_guesses) const;

  // Call it for every step. `seconds` is absent if something else took part of them.
  void record(DraftPlan plan, int num_accepted, std::optional<double> seconds);

  // Of the MTP layer's first guess.
  double acceptance() const { return guess_rates_[0].chance(kPriorChance); }

 private:
  static constexpr double kPriorChance = 0.7;
  static constexpr std::array kPriorSlopes = {0.3, 0.25};

  struct Timing {
    DraftPlan plan;
    double seconds;
  };

  double cost(DraftPlan plan) const { return 1 + plan.count * slopes_.at(plan.source); }
  void learn_slopes(const Timing& before, const Timing& after);

  std::array<Rate, Drafting::kMaxDrafts> guess_rates_;
  std::array<double, 2> slopes_ = kPriorSlopes;
  std::optional<Timing> last_;
  int run_length_ = 0;  // Of steps with drafts.
  int longest_run_ = 2;
};

}  // namespace basalt
