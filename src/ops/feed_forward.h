#pragma once

#include "ops/operands.h"

namespace basalt {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxRoutesPerToken = 16;

// The experts that each token chose, [token][per_token], and their weights. A token's experts are distinct.
struct Routes {
  int per_token = 0;
  int32_t* experts = nullptr;
  float* weights = nullptr;
};

// Picks each token's largest logits, in falling order with ties to the lower index, and weighs them by their softmax.
// Whatever the logits hold, NaN included, the experts are valid and distinct.
struct Route {
  const float* logits = nullptr;  // [token][num_experts]
  int num_experts = 0;
  Routes routes;
};

// f(x) = down * (silu(gate * x) * (up * x)). The three may differ in format; for experts, each is a stack of matrices.
struct Mlp {
  const Matrix* gate = nullptr;
  const Matrix* up = nullptr;
  const Matrix* down = nullptr;

  explicit operator bool() const { return gate != nullptr; }
};

// y = sum over routes of weight * f(x; expert)  +  sigmoid(shared_gate) * f(x; shared)
//
// Either term may be absent: a dense layer is a shared expert with no gate. The output may be the input's memory.
// Precision is that of Project. Decoding sums y = fma(weight, f, y) from zero, in the order of the routes and then the
// shared expert, with the functions of ops/arithmetic.h; so quantized experts give the same bits on every device.
struct FeedForward {
  Input input;
  Mlp experts = {};
  Routes routes = {};
  Mlp shared = {};
  const float* shared_gate = nullptr;  // A logit for each token. Without it the factor is 1.
  Output output;
};

void run_reference(const Step& step, const Route& op);
void run_reference(const Step& step, const FeedForward& op);

}  // namespace basalt
