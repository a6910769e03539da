#include "backends/cuda/device.h"
#include "backends/cuda/read_probe.h"
#include "base/portable.h"

namespace basalt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;  // In flight for each thread.

__global__ void __launch_bounds__(kThreads) read_kernel(uint4* memory, size_t count) {
  const size_t first = static_cast<size_t>(blockIdx.x) * kThreads * kLoads + threadIdx.x;
  uint4 vectors[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) vectors[i] = __ldcs(memory + min(first + i * kThreads, count - 1));
  uint32_t bits = 0;
#pragma unroll
  for (const uint4& vector : vectors) bits |= vector.x | vector.y | vector.z | vector.w;
  if (bits != 0) memory->x = bits;  // Never, but it keeps the loads.
}

}  // namespace

void read_zeros(std::byte* memory, size_t size_bytes, cudaStream_t stream) {
  const size_t count = size_bytes / sizeof(uint4);
  read_kernel<<<ceil_div(count, kThreads * kLoads), kThreads, 0, stream>>>(reinterpret_cast<uint4*>(memory), count);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace basalt::cuda
