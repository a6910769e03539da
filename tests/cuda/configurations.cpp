// The parity suites again: without Hopper's instructions, and with the knobs turned.

#include <set>

#include "backends/backends.h"
#include "backends/cuda/backend.h"
#include "ops/parity.h"

namespace basalt::parity {
namespace {

constexpr size_t kNumTurns = 3;

// From the last choice down, so that the turns keep generous settings together, and frugal ones.
int choice_of(const Knob& knob, size_t turn) {
  return knob.choices[knob.choices.size() - 1 - turn % knob.choices.size()];
}

// All the knobs turn at once, so that a few back ends try every choice.
Device turned(size_t turn) {
  const auto make = [turn]() -> std::unique_ptr<Backend> {
    if (!cuda_available()) return nullptr;
    std::unique_ptr<Backend> backend = make_cuda_backend();
    for (const Knob& knob : backend->knobs()) *knob.value = choice_of(knob, turn);
    return backend;
  };
  return {str("turn{}", turn), make, true};
}

// The portable back end runs with the defaults.
std::vector<Device> configurations() {
  std::vector<Device> devices = {
      {"portable", [] { return cuda_available() ? cuda::make_portable_backend() : nullptr; }, true}};
  for (size_t turn = 0; turn < kNumTurns; ++turn) devices.push_back(turned(turn));
  return devices;
}

TEST(Configurations, ReachEveryChoiceOfEveryKnob) {
  if (!cuda_available()) GTEST_SKIP() << "This machine has no GPU";
  const std::unique_ptr<Backend> backend = make_cuda_backend();
  for (const Knob& knob : backend->knobs()) {
    std::set<int> reached = {*knob.value};
    for (size_t turn = 0; turn < kNumTurns; ++turn) reached.insert(choice_of(knob, turn));
    EXPECT_EQ(reached, std::set(knob.choices.begin(), knob.choices.end())) << knob.name;
  }
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Parity, testing::ValuesIn(configurations()), testing::PrintToStringParamName());

}  // namespace basalt::parity
