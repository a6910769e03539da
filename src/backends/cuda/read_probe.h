#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace basalt::cuda {

// Reads zeroed memory and does nothing with it. No kernel can beat its rate, so benchmarks take that as the limit.
void read_zeros(std::byte* memory, size_t size_bytes, cudaStream_t stream);

}  // namespace basalt::cuda
