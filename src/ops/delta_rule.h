#pragma once

#include "ops/tentative.h"

namespace basalt {

// The Gated DeltaNet between its projections. For each token in turn, and each value head j:
//
//     [q ; k ; v] = silu(causal convolution of qkv)       q and k are l2-normalized by head, with the norm's epsilon
//     S     = exp(decay_rate[j] * softplus(alpha[j] + decay_bias[j])) * S
//     S    += k (sigmoid(beta[j]) * (v - S^T k))^T        with q and k of key head j mod num_key_heads
//     out_j = rms(S^T q / sqrt(head_width)) * gate(z_j)
//
// State and sums are float32; a prompt may round the operands of its products to 11 bits. Heads are 32, 64 or 128 wide,
// and the convolution has 2 to kMaxTaps taps. A tentative step leaves the state as it was and fills the journal. The
// next step first takes in the tokens that were kept, so that every step reads and writes the state once.
struct DeltaRule {
  static constexpr int kMaxTaps = 4;

  enum class Gate : uint8_t { kSigmoid, kSilu };

  int num_key_heads = 0;
  int num_value_heads = 0;
  int head_width = 0;
  int num_taps = 0;
  Gate gate = Gate::kSigmoid;
  const float* convolution = nullptr;  // [channel][tap], the oldest tap first.
  const float* decay_rate = nullptr;
  const float* decay_bias = nullptr;
  Norm norm;  // One head's gains.

  const float* qkv = nullptr;    // [token][num_channels()]
  const float* z = nullptr;      // [token][value head][head_width]
  const float* alpha = nullptr;  // [token][value head]
  const float* beta = nullptr;
  float* state = nullptr;  // state_size() floats in the back end's order; zero before the first token.
  float* out = nullptr;    // Like z.

  constexpr int num_channels() const { return (2 * num_key_heads + num_value_heads) * head_width; }
  constexpr size_t matrices_size() const { return static_cast<size_t>(num_value_heads) * head_width * head_width; }
  // The matrices S, and the convolution's history with room for each value head to keep its own q, k and v.
  constexpr size_t settled_size() const {
    return matrices_size() + static_cast<size_t>(num_taps - 1) * num_value_heads * 3 * head_width;
  }
  // A value head's journal has room for a Journal, and for five vectors and a number of each token.
  constexpr size_t journal_size() const { return 2 * kMaxTentative + size_t{5} * kMaxTentative * head_width; }
  constexpr size_t state_size() const { return settled_size() + num_value_heads * journal_size(); }
};

void run_reference(const Step& step, const DeltaRule& op);

}  // namespace basalt
