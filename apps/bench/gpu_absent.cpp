// Stands in for gpu.cpp in a build without CUDA.

#include "base/fail.h"
#include "bench/gpu.h"

namespace basalt::app {
namespace {

[[noreturn]] void fail_without_cuda() { fail("this build has no CUDA back end to time"); }

}  // namespace

double time_gpu_read(size_t /*size_bytes*/) { fail_without_cuda(); }

Expansion time_expansion(const Kernel::Weights& /*weights*/, std::span<const std::byte> /*blocks*/,
                         size_t /*num_copies*/, size_t /*num_outputs*/) {
  fail_without_cuda();
}

}  // namespace basalt::app
