#pragma once

// Pieces that the reference operations share. Sums are taken in double precision.

#include <vector>

#include "ops/operands.h"

namespace basalt::plain {

using Vector = std::vector<float>;

float dot(const float* a, const float* b, int64_t size);

// `first_gain` skips gains, for a norm that has a set for each stream.
Vector normalized(const float* x, int64_t size, const Norm& norm, int64_t first_gain = 0);

// Matrix number `index` of a stack, times x.
Vector product(const Matrix& matrix, const Vector& x, int index = 0);

void emit(const Output& output, int64_t token, const Vector& y);

}  // namespace basalt::plain
