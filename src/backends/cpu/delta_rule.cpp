#include <algorithm>
#include <array>

#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {
namespace {

constexpr int kMaxWidth = 128;
constexpr int kLineFloats = 16;
constexpr int kBatchTokens = kMaxTentative;

// A thread's scratch memory for a batch of one head's tokens.
struct Batch {
  using Vectors = std::array<float, size_t{kBatchTokens} * kMaxWidth>;

  std::array<Vectors, 3> qkv;
  Vectors delta;
  std::array<float, size_t{kMaxWidth} * kMaxWidth> matrix;
  std::array<float, size_t{DeltaRule::kMaxTaps} * kMaxWidth> taps;
  std::array<float, kBatchTokens> decay;
  std::array<float, kBatchTokens> beta;
  std::array<float, kBatchTokens> q_dot_k;
};

// One value head's state. Heads share nothing that is written.
class Head {
 public:
  Head(const DeltaRule& op, ptrdiff_t index)
      : op_(op),
        index_(index),
        width_(op.head_width),
        journal_(op.state + op.settled_size() + index * op.journal_size()) {}

  void run(const Step& step, Batch& batch) const {
    auto& journal = *reinterpret_cast<Journal*>(journal_);
    Changes earlier = journaled_changes(journal.num_kept_before(*step.position));
    for (int part = 0; part < 3; ++part) remember(part, journaled(part), width_, earlier.count);
    journal = Journal::of(step, *step.position);
    for (int first = 0; first < step.num_tokens; first += kBatchTokens, earlier.count = 0) {
      run_batch(earlier, first, std::min(kBatchTokens, step.num_tokens - first), is_tentative(step), batch);
    }
  }

 private:
  // [token][channel]: the inputs of q, k and v, then the changes' k and delta.
  float* journaled(ptrdiff_t vector) const { return journal_ + kMaxTentative * (2 + vector * width_); }
  Changes journaled_changes(int count) const { return {count, journaled(3), journaled(4), journal_ + kMaxTentative}; }

  // [token][channel], for q, k or v.
  float* history(int part) const {
    return op_.state + op_.matrices_size() + (3 * index_ + part) * (op_.num_taps - 1) * width_;
  }

  void remember(int part, const float* inputs, ptrdiff_t stride, int num_tokens) const {
    const ptrdiff_t length = op_.num_taps - 1;
    for (ptrdiff_t to = 0, from = num_tokens; to < length && num_tokens > 0; ++to, ++from) {
      std::copy_n(from < length ? history(part) + from * width_ : inputs + (from - length) * stride, width_,
                  history(part) + to * width_);
    }
  }

  void convolve_part(int part, ptrdiff_t first_token, int num_tokens, bool is_tentative, Batch& batch) const {
    const ptrdiff_t source = ptrdiff_t{part} * op_.num_key_heads + (part == 2 ? index_ : index_ % op_.num_key_heads);
    const float* inputs = op_.qkv + first_token * op_.num_channels() + source * width_;
    convolve({.num_channels = op_.head_width,
              .num_taps = op_.num_taps,
              .taps = op_.convolution + source * width_ * op_.num_taps,
              .history = history(part),
              .scratch = batch.taps.data()},
             num_tokens, inputs, op_.num_channels(), batch.qkv[part].data(), width_);
    if (!is_tentative) remember(part, inputs, op_.num_channels(), num_tokens);
    for (ptrdiff_t t = 0; is_tentative && t < num_tokens; ++t) {
      std::copy_n(inputs + t * op_.num_channels(), width_, journaled(part) + t * width_);
    }
  }

  void run_batch(const Changes& earlier, ptrdiff_t first_token, int num_tokens, bool is_tentative, Batch& batch) const {
    for (int part = 0; part < 3; ++part) convolve_part(part, first_token, num_tokens, is_tentative, batch);

    auto& [q, k, v] = batch.qkv;
    const auto normalize_l2 = [&](float* x, float factor) {
      scale(factor / std::sqrt(dot(x, x, op_.head_width) + op_.norm.epsilon), x, op_.head_width, x);
    };
    for (ptrdiff_t t = 0; t < num_tokens; ++t) {
      const ptrdiff_t at = (first_token + t) * op_.num_value_heads + index_;
      for (ptrdiff_t i = at * width_; i < (at + 1) * width_; i += kLineFloats) {
        __builtin_prefetch(op_.z + i, 0, 2);
        __builtin_prefetch(op_.out + i, 1, 2);
      }
      normalize_l2(&q[t * width_], 1 / std::sqrt(static_cast<float>(width_)));
      normalize_l2(&k[t * width_], 1);
      batch.decay[t] = exponential(op_.decay_rate[index_] * softplus(op_.alpha[at] + op_.decay_bias[index_]));
      batch.beta[t] = sigmoid(op_.beta[at]);
      batch.q_dot_k[t] = dot(&q[t * width_], &k[t * width_], op_.head_width);
    }

    advance({.width = op_.head_width,
             .earlier = earlier,
             .tokens = {num_tokens, k.data(), batch.delta.data(), batch.decay.data()},
             .is_tentative = is_tentative,
             .q = q.data(),
             .v = v.data(),
             .beta = batch.beta.data(),
             .q_dot_k = batch.q_dot_k.data(),
             .matrix = op_.state + index_ * width_ * width_,
             .scratch = batch.matrix.data()});
    if (is_tentative) {
      const Changes journal = journaled_changes(num_tokens);
      std::copy_n(k.data(), num_tokens * width_, journal.k);
      std::copy_n(batch.delta.data(), num_tokens * width_, journal.delta);
      std::copy_n(batch.decay.data(), num_tokens, journal.decay);
    }

    for (ptrdiff_t t = 0; t < num_tokens; ++t) {
      const ptrdiff_t at = ((first_token + t) * op_.num_value_heads + index_) * width_;
      normalize(&v[t * width_], op_.head_width, op_.norm, 0, &v[t * width_]);
      (op_.gate == DeltaRule::Gate::kSilu ? gate_by_silu : gate_by_sigmoid)(op_.z + at, &v[t * width_], op_.head_width,
                                                                            op_.out + at);
    }
  }

  const DeltaRule& op_;
  ptrdiff_t index_;
  ptrdiff_t width_;
  float* journal_;
};

}  // namespace

void execute(Context& context, const Step& step, const DeltaRule& op) {
  auto* batches = context.take<Batch>(context.num_threads());
  context.for_each(op.num_value_heads, int64_t{step.num_tokens} * op.head_width * op.head_width,
                   [&](int head, int thread) { Head(op, head).run(step, batches[thread]); });
}

}  // namespace basalt::cpu
