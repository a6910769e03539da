// The harness must notice the faults that it is there for.

#include <gmock/gmock.h>

#include "backends/backends.h"
#include "ops/compare.h"

namespace basalt::parity {
namespace {

using testing::HasSubstr;

// One token times a matrix of `rows`, into an output of 40.
Results project(int rows, float gain = 1) {
  const auto backend = make_reference_backend();
  Rig rig(*backend, 1, 1, [&](Rig& made) -> std::vector<Operation> {
    return {Project{{made.input(made.random_rows(32))},
                    {{made.matrix(Type::kF32, 32, rows, 1, gain), {made.output({"y", 40, 0.01})}}}}};
  });
  return rig.run({decoding(1)});
}

TEST(Rig, NoticesAStrayWrite) {
  EXPECT_THAT([] { project(41); }, testing::ThrowsMessage<std::exception>(HasSubstr("stray write to y at 40")));
}

TEST(Rig, NoticesAMissingWrite) { EXPECT_THAT(far_from(project(39), project(40)), HasSubstr("y[0][39] is poison")); }

TEST(Rig, NoticesASmallBias) {
  EXPECT_THAT(far_from(project(40, 1.02F), project(40)), HasSubstr("of 0.01 allowed"));
  EXPECT_EQ(far_from(project(40, 1.001F), project(40)), "");
  EXPECT_THAT(differs_from(project(40, 1.001F), project(40)), HasSubstr("y[0][0]"));
}

}  // namespace
}  // namespace basalt::parity
