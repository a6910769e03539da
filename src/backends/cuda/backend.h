#pragma once

#include "ops/backend.h"

namespace basalt::cuda {

// The back end, keeping to the instructions and shared memory of sm_86 on any GPU, so that one card can test both
// paths.
std::unique_ptr<Backend> make_portable_backend();

}  // namespace basalt::cuda
