#include "ops/delta_rule.h"

#include <algorithm>

#include "ops/arithmetic.h"
#include "ops/plain.h"

namespace basalt {
namespace {

// The history is [channel][tap], oldest first.
plain::Vector convolve(const DeltaRule& op, const float* qkv) {
  const int64_t length = op.num_taps - 1;
  plain::Vector mixed(op.num_channels());
  for (int64_t i = 0; i < op.num_channels(); ++i) {
    float* history = op.state + op.matrices_size() + i * length;
    const float* taps = op.convolution + i * op.num_taps;
    mixed[i] = silu(plain::dot(taps, history, length) + taps[length] * qkv[i]);
    std::copy(history + 1, history + length, history);
    history[length - 1] = qkv[i];
  }
  return mixed;
}

void normalize_l2(float* x, int64_t size, float epsilon) {
  const float factor = 1 / std::sqrt(plain::dot(x, x, size) + epsilon);
  for (int64_t i = 0; i < size; ++i) x[i] *= factor;
}

// A head's matrix is stored transposed, [value index][key index].
void advance(const DeltaRule& op, int num_tokens) {
  const int64_t width = op.head_width;
  const int64_t keys_size = op.num_key_heads * width;
  for (int64_t t = 0; t < num_tokens; ++t) {
    plain::Vector mixed = convolve(op, op.qkv + t * op.num_channels());
    for (int64_t first = 0; first < 2 * keys_size; first += width) normalize_l2(&mixed[first], width, op.norm.epsilon);

    for (int j = 0; j < op.num_value_heads; ++j) {
      const int64_t head = t * op.num_value_heads + j;
      const float* q = &mixed[j % op.num_key_heads * width];
      const float* k = q + keys_size;
      const float* v = &mixed[2 * keys_size + j * width];
      const float decay = exponential(op.decay_rate[j] * softplus(op.alpha[head] + op.decay_bias[j]));
      const float beta = sigmoid(op.beta[head]);

      plain::Vector o(width);
      for (int64_t i = 0; i < width; ++i) {
        float* column = op.state + (j * width + i) * width;
        const float delta = beta * (v[i] - decay * plain::dot(column, k, width));
        for (int64_t r = 0; r < width; ++r) column[r] = decay * column[r] + k[r] * delta;
        if (op.out != nullptr) o[i] = plain::dot(column, q, width) / std::sqrt(static_cast<float>(width));
      }
      if (op.out == nullptr) continue;

      o = plain::normalized(o.data(), width, op.norm);
      for (int64_t i = 0; i < width; ++i) {
        const float z = op.z[head * width + i];
        op.out[head * width + i] = o[i] * (op.gate == DeltaRule::Gate::kSilu ? silu(z) : sigmoid(z));
      }
    }
  }
}

}  // namespace

// There is one journal for all heads. It holds the tokens' inputs, which are read again.
void run_reference(const Step& step, const DeltaRule& op) {
  auto& journal = *reinterpret_cast<Journal*>(op.state + op.settled_size());
  float* qkv = op.state + op.settled_size() + kMaxTentative;
  float* alpha = qkv + ptrdiff_t{kMaxTentative} * op.num_channels();
  float* beta = alpha + ptrdiff_t{kMaxTentative} * op.num_value_heads;

  DeltaRule replay = op;
  replay.qkv = qkv;
  replay.alpha = alpha;
  replay.beta = beta;
  replay.out = nullptr;
  advance(replay, journal.num_kept_before(*step.position));

  journal = Journal::of(step, *step.position);
  std::copy_n(op.qkv, journal.num_tokens * op.num_channels(), qkv);
  std::copy_n(op.alpha, journal.num_tokens * op.num_value_heads, alpha);
  std::copy_n(op.beta, journal.num_tokens * op.num_value_heads, beta);

  plain::Vector state(op.state, op.state + op.settled_size());
  DeltaRule trial = op;
  if (is_tentative(step)) trial.state = state.data();
  advance(trial, step.num_tokens);
}

}  // namespace basalt
