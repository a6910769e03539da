#pragma once

#include "ops/backend.h"

namespace basalt::parity {

// Project or FeedForward in the arithmetic of ops/arithmetic.h, on host memory: quantized matrices, and no norm.
void run_exactly(const Step& step, const Operation& operation);

}  // namespace basalt::parity
