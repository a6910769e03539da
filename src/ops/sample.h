#pragma once

#include <bit>
#include <cmath>

#include "ops/arithmetic.h"
#include "ops/operands.h"

namespace basalt {

// The rules of sampling, as functions that every back end shares.
struct SamplingRule {
  float temperature = 0;  // 0 takes the highest score.
  int32_t top_k = 0;      // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;

  // A token's logit after the penalties for having been sampled `count` times.
  BASALT_PORTABLE float score(float logit, int32_t count) const {
    if (count == 0) return logit;
    const float scaled = logit > 0 ? logit / repeat_penalty : logit * repeat_penalty;
    return scaled - presence_penalty - frequency_penalty * static_cast<float>(count);
  }

  // A token's probability relative to the best one's, in units of 2^-32, so that sums do not depend on their order.
  BASALT_PORTABLE uint64_t mass(float score, float best) const {
    return static_cast<uint64_t>(exponential((score - best) / temperature) * 0x1p32F);
  }

  BASALT_PORTABLE uint64_t least_mass() const { return static_cast<uint64_t>(min_p * 0x1p32F); }

  // The mass that the best tokens must reach together.
  BASALT_PORTABLE uint64_t nucleus_mass(uint64_t total) const {
    const auto share = static_cast<uint64_t>(static_cast<double>(top_p) * static_cast<double>(total));
    return share == 0 ? 1 : share;
  }

  // A score under Gumbel noise. The highest is a draw from the softmax, and it depends on no earlier draw.
  BASALT_PORTABLE float perturbed(float score, float best, int32_t position, int32_t token) const {
    const uint64_t bits = mix_bits(mix_bits(seed) ^ (static_cast<uint64_t>(position) << 32 | token));
    const float uniform = (static_cast<float>(bits >> 24) + 0.5F) * 0x1p-40F * (1 - 0x1p-24F);
    return (score - best) / temperature - std::log(-std::log1p(-uniform));
  }
};

// A number that orders candidates by value, and equal values by the lower index first. NaN has a place too.
BASALT_PORTABLE uint64_t rank_key(float value, int32_t index) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // Makes -0 equal to 0.
  return uint64_t{(bits >> 31) != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(index);
}
BASALT_PORTABLE int32_t rank_index(uint64_t key) { return static_cast<int32_t>(~key); }
BASALT_PORTABLE float rank_value(uint64_t key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return std::bit_cast<float>((bits >> 31) != 0 ? bits & 0x7FFFFFFF : ~bits);
}

// Draws the token that follows the step's last, from one row of logits. In the order of rank_key over the scores, it
// keeps the top_k best, of those the fewest that reach the nucleus mass, and of those the ones with the least mass or
// more, and with any mass at all. The highest perturbed score wins, at the position that the new token will have.
struct Sample {
  static constexpr int32_t kNotFinite = -1;  // The result if a logit is NaN or infinite.

  const float* logits = nullptr;
  int vocabulary_size = 0;
  const SamplingRule* rule = nullptr;
  int32_t* counts = nullptr;  // How often each token has been sampled. The winner's is incremented.
  int32_t* token = nullptr;
};

void run_reference(const Step& step, const Sample& op);

}  // namespace basalt
