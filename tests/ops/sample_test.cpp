#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/parity.h"

namespace basalt::parity {
namespace {

constexpr int kLargeVocabulary = 248320;

using Logits = std::function<std::vector<float>(Rig&)>;

struct Window {
  std::vector<int32_t> drafts = {};
  int32_t last_token = 0;  // The draws end with it.
  bool is_guess = false;
};

// What the last of some steps drew, its other results, and then how often each token was drawn. Every row of a window
// has the same logits.
std::vector<int32_t> draw(Backend& backend, const Logits& make_logits, const SamplingRule& rule, int num_steps,
                          const Window& window = {}) {
  constexpr size_t kVerdictWords = sizeof(Sample::Verdict) / sizeof(int32_t);
  const size_t num_tokens = 1 + window.drafts.size();
  Sample op;
  Rig rig(backend, 1, 1, [&](Rig& made) -> std::vector<Operation> {
    const std::vector<float> row = make_logits(made);
    std::vector<float> logits;
    for (size_t t = 0; t < num_tokens; ++t) logits.insert(logits.end(), row.begin(), row.end());
    std::vector<uint32_t> is_last(ceil_div(row.size(), 4));
    is_last[window.last_token / 4] = 1U << window.last_token % 4 * 8;
    op = {made.constant(logits),
          static_cast<int>(row.size()),
          made.constant(std::vector{rule}),
          made.state<int32_t>(row.size()),
          window.is_guess,
          made.constant(window.drafts),
          reinterpret_cast<const uint8_t*>(made.constant(is_last)),
          made.state<int32_t>(num_tokens, kPoison),
          made.state<int32_t>(1, kPoison),
          made.state<int32_t>(1, kPoison),
          made.state<Sample::Verdict>(kVerdictWords)};
    return {op};
  });
  rig.run(Schedule(num_steps, decoding(static_cast<int>(num_tokens))));
  std::vector<int32_t> results;
  for (const auto& [memory, count] :
       std::vector<std::pair<const int32_t*, size_t>>{{op.drawn, num_tokens},
                                                      {op.next_token, 1},
                                                      {op.next_position, 1},
                                                      {&op.verdict->first_position, kVerdictWords},
                                                      {op.counts, op.vocabulary_size}}) {
    std::ranges::copy(rig.read(memory, count), std::back_inserter(results));
  }
  return results;
}

std::string compare(const std::vector<int32_t>& got, const std::vector<int32_t>& expected) {
  const auto [ours, theirs] = std::ranges::mismatch(got, expected);
  return ours == got.end() ? "" : str("result {} is {}, not {}", ours - got.begin(), *ours, *theirs);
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
      {"top-k of 64", {.temperature = 2, .top_k = 64, .top_p = 0.95F, .seed = 7}},
      {"wide top-k", {.temperature = 3, .top_k = 5000, .seed = 3}},
      {"top-p", {.temperature = 1, .top_p = 0.6F, .seed = 4}},
      {"top-p of 0", {.temperature = 1, .top_p = 0, .seed = 5}},
      {"min-p", {.temperature = 1.5F, .min_p = 0.3F, .seed = 6}},
      {"all", {0.8F, 40, 0.9F, 0.05F, 1.1F, 1.5F, 0.1F, 0xFEDCBA9876543210}},
  };
  for (const int size : {1, 33, 1001, kLargeVocabulary}) {
    const int num_steps = size == kLargeVocabulary ? 3 : 40;
    for (const std::string_view shape : {"peaked", "tied"}) {
      const Logits logits = [&](Rig& rig) { return shaped_logits(rig, size, shape); };
      for (const auto& [name, rule] : rules) {
        attempt(str("{} from {} {}", name, size, shape), [&] {
          return compare(draw(backend(), logits, rule, num_steps), draw(reference(), logits, rule, num_steps));
        });
      }
    }
  }
}

TEST_P(Parity, SampleWindows) {
  const Logits logits = [](Rig& rig) { return shaped_logits(rig, 40001, "peaked"); };
  for (const SamplingRule& rule :
       {SamplingRule{.frequency_penalty = 1.5F}, {1, 20, 0.9F, 0, 1, 1, 0, 1}, {.temperature = 1, .top_p = 0.7F}}) {
    std::vector<int32_t> text;
    while (text.size() < kMaxTentative)
      text.push_back(draw(backend(), logits, rule, static_cast<int>(text.size()) + 1)[0]);
    const auto expect_draws = [&](const Window& window, int count) {
      attempt(str("{} of {} at temperature {}", count, window.drafts.size() + 1, rule.temperature), [&] {
        const std::vector<int32_t> got = draw(backend(), logits, rule, 1, window);
        std::vector<int32_t> expected(text.begin(), text.begin() + count);
        expected.resize(window.drafts.size() + 1, Sample::kUnreached);
        expected.insert(expected.end(), {text[count - 1], count, 0, count - 1, count - 1});
        return compare({got.begin(), got.begin() + std::ssize(expected)}, expected) +
               compare(got, draw(reference(), logits, rule, 1, window));
      });
    };
    expect_draws({{text.begin(), text.end() - 1}}, kMaxTentative);
    expect_draws({{text[0], text[1], text[2] + 1, text[3]}}, 3);
    expect_draws({{text[0] + 1, text[1]}}, 1);
    expect_draws({{text[0], text[1]}, text[0]}, 1);
    if (rule.has_penalties()) continue;
    EXPECT_EQ(draw(backend(), logits, rule, 3, {.is_guess = true})[0], text[3]);
  }
}

TEST_P(Parity, SampleNotFinite) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), kInfinity, -kInfinity}) {
    const Logits logits = [&](Rig& rig) {
      std::vector<float> values = rig.random(kLargeVocabulary);
      values[kLargeVocabulary - 2] = bad;
      return values;
    };
    for (const SamplingRule& rule : {SamplingRule{}, SamplingRule{.temperature = 1, .top_k = 20}}) {
      attempt(str("{} at temperature {}", bad, rule.temperature), [&] {
        const std::vector<int32_t> got = draw(backend(), logits, rule, 1, {{5}});
        EXPECT_EQ(got[0], Sample::kNotFinite);
        return compare(got, draw(reference(), logits, rule, 1, {{5}}));
      });
    }
  }
}

}  // namespace
}  // namespace basalt::parity
