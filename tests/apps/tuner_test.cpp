// The search of `bench kernels --tune`, on costs that the test makes up.

#include "bench/tuner.h"

#include <gmock/gmock.h>

#include "basalt/error.h"

namespace basalt::app {
namespace {

class Tuner : public testing::Test {
 protected:
  Tuned search(const std::function<Trial()>& run) { return tune(knobs_, run(), run); }

  int warps = 8;
  int split = 1;

 private:
  std::vector<Knob> knobs_ = {{"warps", Phase::kDecode, {4, 8, 12}, &warps}, {"split", Phase::kDecode, {1, 2}, &split}};
};

TEST_F(Tuner, ReturnsToAKnobThatAnotherHasMadeWorthTurning) {
  const Tuned tuned = search([&] { return Trial{split == 1 ? 20.0 + std::abs(warps - 8) : warps, "same", ""}; });
  EXPECT_EQ(tuned.setting, "warps=4 split=2");
  EXPECT_EQ(tuned.trial.seconds, 4);
  EXPECT_EQ(std::pair(warps, split), std::pair(8, 1));
}

TEST_F(Tuner, IgnoresNoise) {
  EXPECT_EQ(search([&] { return Trial{1000.0 - warps, "same", ""}; }).setting, "defaults");
}

TEST_F(Tuner, NamesASettingThatChangesTheOutput) {
  const auto run = [&] { return Trial{1.0 * split, split == 1 ? "old" : "new", ""}; };
  EXPECT_THAT([&] { search(run); },
              testing::ThrowsMessage<Error>(testing::StrEq("split=2 changes the output's hash from old to new")));
}

}  // namespace
}  // namespace basalt::app
