#pragma once

#include <cstddef>

namespace basalt::cpu {

// Some tokens of one head of the delta rule.
struct Recurrence {
  int num_tokens = 0;
  int width = 0;
  const float* q = nullptr;  // [token][width], as are the next two.
  const float* k = nullptr;
  float* v = nullptr;
  const float* decay = nullptr;  // [token], as are the next two.
  const float* beta = nullptr;
  const float* q_dot_k = nullptr;
  float* matrix = nullptr;  // S, in an order that depends on the instruction set.
};

// For each token in turn: S = decay * S, then S += k (beta * (v - S^T k))^T, and v is replaced by S^T q.
void advance(const Recurrence& recurrence);

}  // namespace basalt::cpu
