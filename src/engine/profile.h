#pragma once

#include <span>
#include <vector>

#include "basalt/engine.h"
#include "ops/backend.h"

namespace basalt {

// Times each kind of stage among a step's operations, as a program of that kind alone: events between the kernels of
// one program would keep them from overlapping. The operations run many times, which spoils their state.
std::vector<StageProfile> profile(Backend& backend, const Step& step, std::span<const Operation> operations);

}  // namespace basalt
