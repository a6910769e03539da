#include "backends/cuda/device.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/fail.h"
#include "formats/list.h"

namespace basalt::cuda {
namespace {

const uint32_t* upload_grid(const Coding& coding, std::span<const int8_t> grid, Buffer& memory) {
  std::vector<uint32_t> entries(grid.size() / coding.code_width);
  std::array<int8_t, 8> levels{};
  if (coding.code_width == 4) {
    std::memcpy(entries.data(), grid.data(), grid.size());
  } else {
    const bool nudged = coding.codes == Codes::kNudgedGrid;
    const std::set<int8_t> values(grid.begin(), grid.end());
    for (size_t i = 0; i < grid.size(); ++i) {
      const auto level = static_cast<uint32_t>(std::distance(values.begin(), values.find(grid[i])));
      levels.at(level) = static_cast<int8_t>(nudged ? grid[i] + 1 : grid[i]);
      levels.at(level + 4) = static_cast<int8_t>(nudged ? grid[i] - 1 : -grid[i]);
      entries[i / 8] |= level << i % 8 * 4;
    }
  }
  const auto level_words = std::bit_cast<std::array<uint32_t, 2>>(levels);
  entries.insert(entries.end(), {level_words[0], level_words[1], 0, 0});
  const size_t size_bytes = entries.size() * sizeof(uint32_t);
  memory = allocate_device(size_bytes);
  check(cudaMemcpy(memory.get(), entries.data(), size_bytes, cudaMemcpyHostToDevice), "copy the codebooks");
  return reinterpret_cast<const uint32_t*>(memory.get());
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears an error that the device survives.
  fail("CUDA cannot {}: {}", action, cudaGetErrorString(status));
}

Buffer allocate_device(size_t size_bytes) {
  void* memory = nullptr;
  if (const cudaError_t status = cudaMalloc(&memory, size_bytes); status != cudaSuccess) {
    check(status, str("allocate {} MiB", ceil_div(size_bytes, 1 << 20)));
  }
  return {static_cast<std::byte*>(memory), cudaFree};
}

Device::Device(bool portable) {
  int index = 0;
  check(cudaGetDevice(&index), "find a GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "query the GPU");
  name_ = properties.name;
  if (properties.major < 8) {
    fail("{} has compute capability {}.{}, and 8.0 or later is needed", name_, properties.major, properties.minor);
  }
  num_multiprocessors_ = properties.multiProcessorCount;
  shared_bytes_per_block_ = static_cast<int>(properties.sharedMemPerBlockOptin);
  if (portable) {
    shared_bytes_per_block_ = std::min(shared_bytes_per_block_, 99 << 10);
  } else {
    features_ = kernel_features();
  }
  num_clusters_[1] = num_multiprocessors_;
  for (int size = 2; size <= kMaxCluster && modern(); ++size)
    num_clusters_.at(size) = count_clusters(size, shared_bytes_per_block_);

  counters_ = allocate_device(kNumCounters * sizeof(unsigned));
  check(cudaMemset(counters_.get(), 0, kNumCounters * sizeof(unsigned)), "clear memory");
  formats::All::for_each([&]<class Format> {
    if constexpr (requires { requires Format::kCoding.code_width > 1; }) {
      grids_[static_cast<size_t>(Format::kType)] =
          upload_grid(Format::kCoding, Format::kCodebook, grid_memory_.emplace_back());
    }
  });
  check(cudaStreamSynchronize(nullptr), "copy the codebooks");
}

}  // namespace basalt::cuda
