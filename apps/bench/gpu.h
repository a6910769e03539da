#pragma once

// The measurements that call CUDA themselves. In a build without it they throw.

#include <cstddef>
#include <span>
#include <string>

#include "bench/kernel_names.h"

namespace basalt::app {

// The time that a kernel with no arithmetic takes to read so much memory.
double time_gpu_read(size_t size_bytes);

struct Expansion {
  double seconds = 0;
  std::string hash;
};

// Expands `num_copies` of one matrix through the public header, back to back in a graph, into `num_outputs` in turn.
Expansion time_expansion(const Kernel::Weights& weights, std::span<const std::byte> blocks, size_t num_copies,
                         size_t num_outputs);

}  // namespace basalt::app
