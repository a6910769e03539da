#include "ops/sample.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace basalt {

void run_reference(const Step& step, const Sample& op) {
  const SamplingRule& rule = *op.rule;
  std::vector<uint64_t> keys(op.vocabulary_size);
  for (int i = 0; i < op.vocabulary_size; ++i) {
    if (!std::isfinite(op.logits[i])) {
      *op.token = Sample::kNotFinite;
      return;
    }
    keys[i] = rank_key(rule.score(op.logits[i], op.counts[i]), i);
  }
  std::ranges::sort(keys, std::greater{});

  uint64_t winner = keys.front();
  if (rule.temperature > 0) {
    const float best = rank_value(keys.front());
    if (rule.top_k > 0) keys.resize(std::min(rule.top_k, op.vocabulary_size));
    uint64_t total = 0;
    for (const uint64_t key : keys) total += rule.mass(rank_value(key), best);

    winner = 0;
    uint64_t kept = 0;
    for (const uint64_t key : keys) {
      const uint64_t mass = rule.mass(rank_value(key), best);
      if (kept >= rule.nucleus_mass(total) || mass < rule.least_mass()) break;
      kept += mass;
      const int32_t token = rank_index(key);
      const float score = rule.perturbed(rank_value(key), best, *step.position + step.num_tokens, token);
      winner = std::max(winner, rank_key(score, token));
    }
  }
  *op.token = rank_index(winner);
  ++op.counts[*op.token];
}

}  // namespace basalt
