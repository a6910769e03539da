#include "text/jinja/limits.h"

#include "base/fail.h"

namespace basalt::jinja {
namespace {

thread_local size_t steps_left = SIZE_MAX;

}  // namespace

Budget::Budget() { steps_left = kMaxSteps; }
Budget::~Budget() { steps_left = SIZE_MAX; }

void spend(size_t steps) {
  if (steps > steps_left) fail("rendering takes more than {} steps", kMaxSteps);
  steps_left -= steps;
}

Nesting::Nesting(int& depth, int limit, std::string_view what) : depth_(&depth) {
  if (depth >= limit) fail("{} nest more than {} deep", what, limit);
  ++depth;
}

}  // namespace basalt::jinja
