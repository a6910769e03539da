#include "ops/sample.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace basalt {
namespace {

int32_t draw(const Sample& op, const float* logits, int position) {
  const SamplingRule& rule = *op.rule;
  std::vector<uint64_t> keys(op.vocabulary_size);
  for (int i = 0; i < op.vocabulary_size; ++i) {
    if (!std::isfinite(logits[i])) return Sample::kNotFinite;
    keys[i] = rank_key(rule.score(logits[i], op.counts[i]), i);
  }
  std::ranges::sort(keys, std::greater{});
  if (rule.temperature <= 0) return rank_index(keys.front());

  const float best = rank_value(keys.front());
  if (rule.top_k > 0) keys.resize(std::min(rule.top_k, op.vocabulary_size));
  uint64_t total = 0;
  for (const uint64_t key : keys) total += rule.mass(rank_value(key), best);

  uint64_t winner = 0;
  uint64_t kept = 0;
  for (const uint64_t key : keys) {
    const uint64_t mass = rule.mass(rank_value(key), best);
    if (kept >= rule.nucleus_mass(total) || mass < rule.least_mass()) break;
    kept += mass;
    const int32_t token = rank_index(key);
    winner = std::max(winner, rank_key(rule.perturbed(rank_value(key), best, position, token), token));
  }
  return rank_index(winner);
}

}  // namespace

void run_reference(const Step& step, const Sample& op) {
  op.draw_in_turn(step, [&](const float* logits, int position) { return draw(op, logits, position); });
}

}  // namespace basalt
