#pragma once

#include <memory>

#include "ops/backend.h"

namespace basalt {

// The plain operations in float32, on one thread: slow, and the judge of the others.
std::unique_ptr<Backend> make_reference_backend();

// With 0 threads, one for each core that the process may use.
std::unique_ptr<Backend> make_cpu_backend(int num_threads = 0);

// Whether this build has the CUDA back end and this machine a GPU that it can use.
bool cuda_available();

// If there is none, throws the reason.
std::unique_ptr<Backend> make_cuda_backend();

}  // namespace basalt
