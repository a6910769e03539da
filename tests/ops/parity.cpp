#include "ops/parity.h"

#include <algorithm>
#include <optional>

#include "backends/backends.h"
#include "ops/compare.h"
#include "ops/exact.h"

namespace basalt::parity {
namespace {

constexpr int kMaxLines = 24;
constexpr int kExactTokens = 3;

// The steps that fit in `num_tokens`, the last cut short.
Schedule within(int num_tokens, const Schedule& steps) {
  Schedule schedule;
  for (Step step : steps) {
    step.num_tokens = std::min(step.num_tokens, num_tokens);
    num_tokens -= step.num_tokens;
    if (step.num_tokens > 0) schedule.push_back(step);
  }
  return schedule;
}

Schedule windows(const Case& test_case, const std::vector<int>& sizes) {
  Schedule schedule = {prompt(test_case.depth)};
  for (const int size : sizes) schedule.push_back(decoding(size));
  return within(test_case.num_tokens, schedule);
}

// "p17 d3" for a prompt of 17 tokens, then a window of 3.
std::string describe(const Schedule& schedule) {
  std::string text;
  for (const Step& step : schedule) text += str(" {}{}", step.phase == Phase::kPrompt ? 'p' : 'd', step.num_tokens);
  return text;
}

}  // namespace

void Parity::SetUp() {
  backend_ = GetParam().make();
  if (!backend_) GTEST_SKIP() << "This build or machine cannot run " << GetParam().name;
  reference_ = make_reference_backend();
}

void Parity::TearDown() { EXPECT_EQ(num_failures_, 0) << failures_; }

bool Parity::attempt(const std::string& name, const std::function<std::string()>& body) {
  std::string failure;
  try {
    failure = body();
  } catch (const Error& error) {
    failure = error.what();
  }
  if (!failure.empty() && num_failures_++ < kMaxLines) failures_ += str("{}: {}\n", name, failure);
  return failure.empty();
}

void Parity::check(const Case& test_case, const Rig::Problem& problem) {
  const int num_tokens = test_case.num_tokens;
  const int num_judged = test_case.num_skipped > 0 ? num_tokens : test_case.num_distinct;
  Rig judge(reference(), num_judged, test_case.num_distinct, problem, test_case.num_skipped);
  const Results expected = judge.run({prompt(num_judged)});

  std::optional<Rig> rig;
  const auto stage = [&](const std::string& what, const std::function<std::string()>& body) {
    return attempt(test_case.name + "," + what, body);
  };
  if (!stage(" loading", [&] {
        return rig.emplace(backend(), num_tokens, test_case.num_distinct, problem, test_case.num_skipped), "";
      }))
    return;

  // A phase stops at its first failure, so that a case takes two lines at most.
  Results alone;
  bool decodes = stage(" one at a time", [&] {
    alone = rig->run(windows(test_case, std::vector(kMaxWindow, 1)));
    return far_from(alone, expected);
  });
  if (decodes && test_case.exact) {
    const Step step = decoding(std::min(kExactTokens, test_case.num_distinct));
    decodes = stage(" exact bits", [&] { return differs_from(alone, judge.run({step}, run_exactly)); });
  }
  for (const auto& sizes : {std::vector{2, 3, 4, 5, 8, 9, 33}, {7, 16, 17, 24}, {kMaxWindow}}) {
    const Schedule schedule = windows(test_case, sizes);
    decodes = decodes && stage(describe(schedule), [&] { return differs_from(rig->run(schedule), alone); });
  }
  const Schedule kept = windows(test_case, {1, 2, 1, 5, 3, 13, 1, 17, 4});
  for (const int num_drafts : {3, kMaxTentative}) {
    decodes = decodes &&
              (test_case.num_distinct < num_tokens ||
               stage(" rejecting drafts", [&] { return differs_from(rig->run_with_drafts(kept, num_drafts), alone); }));
  }

  const Schedule whole = {prompt(num_tokens)};
  const Schedule mixed = within(num_tokens, {prompt(1), prompt(17), decoding(3), prompt(2), decoding(1), prompt(130),
                                             decoding(8), prompt(num_tokens)});
  const auto far_after_prompt = [&](Results got) {
    if (GetParam().rounds_prompts) {
      for (Result& result : got) result.tolerance = std::max(result.tolerance, result.rounded_prompt_tolerance);
    }
    return far_from(got, expected);
  };
  Results first;
  const bool reads = stage(describe(whole), [&] { return far_after_prompt(first = rig->run(whole)); }) &&
                     stage(" prompt again", [&] { return differs_from(rig->run(whole), first); });
  if (decodes && reads) stage(describe(mixed), [&] { return far_after_prompt(rig->run_with_drafts(mixed, 2)); });
}

}  // namespace basalt::parity
