#pragma once

#include "basalt/engine.h"
#include "gguf/metadata.h"
#include "ops/sample.h"

namespace basalt {

// Both throw for a value out of range, naming it.
Sampling read_sampling(const gguf::Metadata& metadata);
SamplingRule make_rule(const Sampling& sampling);

}  // namespace basalt
