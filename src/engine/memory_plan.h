#pragma once

#include "engine/sequence.h"

namespace basalt {

inline constexpr int kMaxContext = 1 << 24;  // Beyond it, float32 cannot tell positions apart.

// The context that a caller gets who names none, if it fits.
int default_context(const model::Geometry& geometry);

// The limits with which the weights and one sequence fit the back end's free memory. The chunk shrinks first, since
// that costs only speed; then the context, if the wanted one is 0. If nothing fits, it throws a line that says what is
// needed, what is free and what to lower.
SequenceLimits plan_memory(const model::Checkpoint& checkpoint, const Backend& backend, SequenceLimits wanted,
                           Backend::Use experts = Backend::Use::kProduct);

}  // namespace basalt
