#include "ops/feed_forward.h"

#include <algorithm>
#include <functional>

#include "ops/plain.h"
#include "ops/sample.h"

namespace basalt {

void run_reference(const Step& step, const Route& op) {
  const int count = op.routes.per_token;
  std::vector<uint64_t> keys(op.num_experts);
  for (int64_t t = 0; t < step.num_tokens; ++t) {
    const float* logits = op.logits + t * op.num_experts;
    int32_t* experts = op.routes.experts + t * count;
    float* weights = op.routes.weights + t * count;

    for (int e = 0; e < op.num_experts; ++e) keys[e] = rank_key(logits[e], e);
    std::ranges::partial_sort(keys, keys.begin() + count, std::greater{});
    float total = 0;
    for (int i = 0; i < count; ++i) {
      experts[i] = rank_index(keys[i]);
      weights[i] = exponential(logits[experts[i]] - logits[experts[0]]);
      total += weights[i];
    }
    for (int i = 0; i < count; ++i) weights[i] /= total;
  }
}

void run_reference(const Step& step, const FeedForward& op) {
  const Mlp& either = op.experts ? op.experts : op.shared;
  const int64_t width = either.gate->source.columns;
  for (int64_t t = 0; t < step.num_tokens; ++t) {
    const plain::Vector x = plain::normalized(op.input.values + t * width, width, op.input.norm);
    plain::Vector y(either.down->source.rows);
    const auto add = [&](const Mlp& mlp, int expert, float weight) {
      plain::Vector hidden = plain::product(*mlp.gate, x, expert);
      const plain::Vector up = plain::product(*mlp.up, x, expert);
      for (size_t i = 0; i < hidden.size(); ++i) hidden[i] = silu(hidden[i]) * up[i];
      const plain::Vector f = plain::product(*mlp.down, hidden, expert);
      for (size_t i = 0; i < y.size(); ++i) y[i] = std::fma(weight, f[i], y[i]);
    };

    const int count = op.experts ? op.routes.per_token : 0;
    for (int64_t i = t * count; i < (t + 1) * count; ++i) add(op.experts, op.routes.experts[i], op.routes.weights[i]);
    if (op.shared) add(op.shared, 0, op.shared_gate != nullptr ? sigmoid(op.shared_gate[t]) : 1);
    plain::emit(op.output, t, y);
  }
}

}  // namespace basalt
