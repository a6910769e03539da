#pragma once

#include <span>
#include <vector>

namespace basalt::model {

struct RopeGeometry {
  int num_pairs = 0;
  double base = 0;
  double stretch = 1;    // Positions are divided by it: for every pair, or under YaRN only for the slow ones.
  int yarn_context = 0;  // The context before stretching; 0 without YaRN.
  double attention_factor = 1;
  bool has_divisors = false;  // Llama 3.1 stores a divisor for each pair's frequency.

  // Each pair's angle per position. `divisors` may be empty.
  std::vector<float> frequencies(std::span<const float> divisors) const;
  // The factor of every sine and cosine.
  float magnitude() const;
};

}  // namespace basalt::model
