#pragma once

#include <cstdint>
#include <span>

#include "ops/sample.h"

namespace basalt::cpu {

// The `count` highest rank_keys of the values, in any order. They lie in `keys`, which has room for all the values.
std::span<uint64_t> select_best(std::span<const float> values, int count, uint64_t* keys);

// scores[i] = rule.score(logits[i], counts[i]). Returns the highest rank_key, or 0 if a logit is not finite.
uint64_t score_logits(const SamplingRule& rule, const float* logits, const int32_t* counts, int count, float* scores);

// masses[i] = rule.mass(scores[i], best), before it is cut to an integer.
void weigh_scores(const SamplingRule& rule, const float* scores, float best, int count, float* masses);

}  // namespace basalt::cpu
