#pragma once

#include "ops/backend.h"

namespace basalt::cuda {

// The back end, keeping to the instructions of sm_80 on any GPU, so that one card can test both paths.
std::unique_ptr<Backend> make_portable_backend();

}  // namespace basalt::cuda
