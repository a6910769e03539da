#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace basalt::model {
namespace {

// YaRN leaves alone the pairs that turn at least 32 times in the original context, stretches those that turn at most
// once, and blends in between.
double stretched_share(const RopeGeometry& rope, int pair) {
  if (rope.yarn_context == 0) return 1;
  const auto pair_turning = [&](double turns) {
    return rope.num_pairs * std::log(rope.yarn_context / (2 * std::numbers::pi * turns)) / std::log(rope.base);
  };
  const double first = std::max(std::floor(pair_turning(32)), 0.0);
  const double last = std::min(std::ceil(pair_turning(1)), 2.0 * rope.num_pairs - 1);
  return std::clamp((pair - first) / std::max(last - first, 0.001), 0.0, 1.0);
}

}  // namespace

std::vector<float> RopeGeometry::frequencies(std::span<const float> divisors) const {
  std::vector<float> result(num_pairs);
  for (int pair = 0; pair < num_pairs; ++pair) {
    const double plain = std::pow(base, -static_cast<double>(pair) / num_pairs);
    const double scaled = std::lerp(plain, plain / stretch, stretched_share(*this, pair));
    result[pair] = static_cast<float>(divisors.empty() ? scaled : scaled / divisors[pair]);
  }
  return result;
}

float RopeGeometry::magnitude() const {
  const double yarn = yarn_context != 0 && stretch > 1 ? 1 + 0.1 * std::log(stretch) : 1;
  return static_cast<float>(attention_factor * yarn);
}

}  // namespace basalt::model
