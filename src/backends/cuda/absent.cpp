// Stands in for the CUDA back end in a build without it.

#include "backends/backends.h"
#include "base/fail.h"

namespace basalt {

bool cuda_available() { return false; }

std::unique_ptr<Backend> make_cuda_backend() {
  fail("this build has no CUDA back end; build again where nvcc is present");
}

}  // namespace basalt
