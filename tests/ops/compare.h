#pragma once

// Each comparison returns a short description of the first output that fails it, or nothing.

#include "ops/rig.h"

namespace basalt::parity {

// Within each output's tolerance, and NaN exactly where expected. The rows of `expected` repeat if `got` has more.
std::string far_from(const Results& got, const Results& expected);

// Bit for bit, with all NaNs alike, over the tokens that both have.
std::string differs_from(const Results& got, const Results& expected);

}  // namespace basalt::parity
