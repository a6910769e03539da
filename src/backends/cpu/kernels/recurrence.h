#pragma once

#include <cstddef>

namespace basalt::cpu {

// What tokens do to one head's matrix, in turn: S = decay * S + k delta^T.
struct Changes {
  int count = 0;
  float* k = nullptr;  // [token][width], as is the next.
  float* delta = nullptr;
  float* decay = nullptr;  // [token]
};

// Some tokens of one head of the delta rule.
struct Recurrence {
  int width = 0;
  Changes earlier;  // Those that the matrix has yet to take in.
  Changes tokens;   // Their deltas are results.
  bool is_tentative = false;
  const float* q = nullptr;  // [token][width], as is the next.
  float* v = nullptr;
  const float* beta = nullptr;  // [token], as is the next.
  const float* q_dot_k = nullptr;
  float* matrix = nullptr;   // S, in an order that depends on the instruction set.
  float* scratch = nullptr;  // As large as the matrix.
};

// Applies the earlier changes. Then for each token in turn, delta = beta * (v - decay * S^T k) changes S, and v is
// replaced by S^T q. Tentative tokens change only a copy of S.
void advance(const Recurrence& recurrence);

}  // namespace basalt::cpu
