#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/parity.h"

namespace basalt::parity {
namespace {

constexpr int kLargeVocabulary = 248320;

using Logits = std::function<std::vector<float>(Rig&)>;

// The last token drawn in the steps of `schedule`, and then how often each was.
std::vector<int32_t> draw(Backend& backend, const Logits& make_logits, const SamplingRule& rule,
                          const Schedule& schedule) {
  Sample op;
  Rig rig(backend, 1, 1, [&](Rig& made) -> std::vector<Operation> {
    std::vector<float> logits = make_logits(made);
    const size_t size = logits.size();
    // The last row of a window starts wherever the vocabulary's size puts it.
    logits.insert(logits.begin(), size % 4, std::bit_cast<float>(kPoison));
    op = {made.constant(logits) + size % 4, static_cast<int>(size), made.constant(std::vector{rule}),
          made.state<int32_t>(size), made.state<int32_t>(1, kPoison)};
    return {op};
  });
  rig.run(schedule);
  std::vector<int32_t> drawn = rig.read(op.counts, op.vocabulary_size);
  drawn.insert(drawn.begin(), rig.read(op.token, 1)[0]);
  return drawn;
}

std::string compare(const std::vector<int32_t>& got, const std::vector<int32_t>& expected) {
  const auto [ours, theirs] = std::ranges::mismatch(got, expected);
  if (ours == got.end()) return "";
  if (ours == got.begin()) return str("the last token is {}, not {}", *ours, *theirs);
  return str("token {} was drawn {} times, not {}", ours - got.begin() - 1, *ours, *theirs);
}

std::vector<float> shaped_logits(Rig& rig, int size, std::string_view shape) {
  std::vector<float> logits = rig.random(size);
  for (float& logit : logits) {
    if (shape == "tied") logit = std::round(logit);
    if (shape == "peaked") logit = -1.5F * std::log(1.73206F + logit) - 8;  // A few stand out, as in a model.
  }
  return logits;
}

struct NamedRule {
  std::string name;
  SamplingRule rule;
};

TEST_P(Parity, Sample) {
  const std::vector<NamedRule> rules = {
      {"greedy", {}},
      {"greedy with penalties", {.repeat_penalty = 1.3F, .presence_penalty = 0.5F, .frequency_penalty = 0.7F}},
      {"temperature", {.temperature = 0.7F, .seed = 1}},
      {"top-k", {.temperature = 2, .top_k = 3, .seed = 2}},
      {"wide top-k", {.temperature = 3, .top_k = 5000, .seed = 3}},
      {"top-p", {.temperature = 1, .top_p = 0.6F, .seed = 4}},
      {"top-p of 0", {.temperature = 1, .top_p = 0, .seed = 5}},
      {"min-p", {.temperature = 1.5F, .min_p = 0.3F, .seed = 6}},
      {"all", {0.8F, 40, 0.9F, 0.05F, 1.1F, 1.5F, 0.1F, 0xFEDCBA9876543210}},
  };
  for (const int size : {1, 33, 1001, kLargeVocabulary}) {
    Schedule schedule = {prompt(17), decoding(3)};
    schedule.resize(size == kLargeVocabulary ? 3 : 40, decoding(1));
    for (const std::string_view shape : {"peaked", "tied"}) {
      const Logits logits = [&](Rig& rig) { return shaped_logits(rig, size, shape); };
      for (const auto& [name, rule] : rules) {
        attempt(str("{} from {} {}", name, size, shape), [&] {
          return compare(draw(backend(), logits, rule, schedule), draw(reference(), logits, rule, schedule));
        });
      }
    }
  }
}

TEST_P(Parity, SampleNotFinite) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<int32_t> expected(1 + kLargeVocabulary);
  expected[0] = Sample::kNotFinite;
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), kInfinity, -kInfinity}) {
    const Logits logits = [&](Rig& rig) {
      std::vector<float> values = rig.random(kLargeVocabulary);
      values[kLargeVocabulary - 2] = bad;
      return values;
    };
    for (const SamplingRule& rule : {SamplingRule{}, SamplingRule{.temperature = 1, .top_k = 20}}) {
      attempt(str("{} at temperature {}", bad, rule.temperature),
              [&] { return compare(draw(backend(), logits, rule, {decoding(1)}), expected); });
    }
  }
}

}  // namespace
}  // namespace basalt::parity
