#pragma once

#include <memory>

#include "backends/backends.h"
#include "basalt/engine.h"

namespace basalt {

// `device` is not kAuto. Only the CPU uses `num_threads`.
inline std::unique_ptr<Backend> make_backend(Device device, int num_threads) {
  if (device == Device::kCuda) return make_cuda_backend();
  return device == Device::kCpu ? make_cpu_backend(num_threads) : make_reference_backend();
}

}  // namespace basalt
