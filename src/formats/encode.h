#pragma once

#include <cstddef>
#include <span>

#include "basalt/type.h"

namespace basalt {

// Rounds to Q8_0, F16, BF16 or F32, with ggml's bits. Returns false if a value is not finite, or too large for the
// type; it then decodes to something that is not finite.
bool encode(Type type, std::span<const float> values, std::byte* out);

}  // namespace basalt
