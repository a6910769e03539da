#include <algorithm>
#include <array>

#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {
namespace {

constexpr int kMaxWidth = 128;
constexpr int kBatchTokens = 16;

// A thread's scratch memory for a batch of one head's tokens.
struct Batch {
  std::array<std::array<float, size_t{kBatchTokens} * kMaxWidth>, 3> qkv;
  std::array<float, size_t{DeltaRule::kMaxTaps} * kMaxWidth> taps;
  std::array<float, kBatchTokens> decay;
  std::array<float, kBatchTokens> beta;
  std::array<float, kBatchTokens> q_dot_k;
};

// The convolution's history is [value head][q, k, v][token][channel], so that heads share nothing that is written.
void run_batch(const DeltaRule& op, ptrdiff_t head, ptrdiff_t first_token, int num_tokens, Batch& batch) {
  const ptrdiff_t width = op.head_width;
  const ptrdiff_t key_head = head % op.num_key_heads;
  const std::array sources = {key_head, op.num_key_heads + key_head, ptrdiff_t{2} * op.num_key_heads + head};
  for (int part = 0; part < 3; ++part) {
    const Convolution convolution{
        .num_channels = op.head_width,
        .num_taps = op.num_taps,
        .taps = op.convolution + sources[part] * width * op.num_taps,
        .history = op.state + op.matrices_size() + (3 * head + part) * (op.num_taps - 1) * width,
        .scratch = batch.taps.data()};
    convolve(convolution, num_tokens, op.qkv + first_token * op.num_channels() + sources[part] * width,
             op.num_channels(), batch.qkv[part].data(), width);
  }

  auto& [q, k, v] = batch.qkv;
  const auto normalize_l2 = [&](float* x, float factor) {
    scale(factor / std::sqrt(dot(x, x, op.head_width) + op.norm.epsilon), x, op.head_width, x);
  };
  for (ptrdiff_t t = 0; t < num_tokens; ++t) {
    const ptrdiff_t at = (first_token + t) * op.num_value_heads + head;
    normalize_l2(&q[t * width], 1 / std::sqrt(static_cast<float>(width)));
    normalize_l2(&k[t * width], 1);
    batch.decay[t] = exponential(op.decay_rate[head] * softplus(op.alpha[at] + op.decay_bias[head]));
    batch.beta[t] = sigmoid(op.beta[at]);
    batch.q_dot_k[t] = dot(&q[t * width], &k[t * width], op.head_width);
  }

  advance({num_tokens, op.head_width, q.data(), k.data(), v.data(), batch.decay.data(), batch.beta.data(),
           batch.q_dot_k.data(), op.state + head * width * width});

  for (ptrdiff_t t = 0; t < num_tokens; ++t) {
    const ptrdiff_t at = ((first_token + t) * op.num_value_heads + head) * width;
    normalize(&v[t * width], op.head_width, op.norm, 0, &v[t * width]);
    (op.gate == DeltaRule::Gate::kSilu ? gate_by_silu : gate_by_sigmoid)(op.z + at, &v[t * width], op.head_width,
                                                                         op.out + at);
  }
}

}  // namespace

void execute(Context& context, const Step& step, const DeltaRule& op) {
  auto* batches = context.take<Batch>(context.num_threads());
  context.for_each(op.num_value_heads, int64_t{step.num_tokens} * op.head_width * op.head_width,
                   [&](int head, int thread) {
                     for (int first = 0; first < step.num_tokens; first += kBatchTokens) {
                       run_batch(op, head, first, std::min(kBatchTokens, step.num_tokens - first), batches[thread]);
                     }
                   });
}

}  // namespace basalt::cpu
