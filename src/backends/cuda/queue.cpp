#include "backends/cuda/queue.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/portable.h"

namespace basalt::cuda {
namespace {

constexpr size_t kScratchAlignment = 256;

// Lets a kernel use all the shared memory. Kernels that differ in this cannot share a multiprocessor, so all get it.
void configure_once(const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> configured;
  int index = 0;
  check(cudaGetDevice(&index), "find a GPU");
  const std::scoped_lock lock(mutex);
  if (configured.contains({index, kernel})) return;

  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index), "query the GPU");
  const int dynamic_bytes = shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), "set up a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "set up a kernel");
  configured.emplace(index, kernel);
}

}  // namespace

Queue Queue::rehearsal(const Device& device, const Tuning& tuning) {
  alignas(kScratchAlignment) static std::byte never_used;
  Queue queue(device, tuning, nullptr, &never_used);
  queue.rehearsing_ = true;
  return queue;
}

std::byte* Queue::take_scratch(size_t size_bytes) {
  std::byte* memory = rehearsing_ ? scratch_ : scratch_ + used_bytes_;
  used_bytes_ += round_up(size_bytes, kScratchAlignment);
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return memory;
}

void Queue::launch_untyped(const void* kernel, const Grid& grid, const void* parameters) {
  configure_once(kernel);
  if (grid.shared_bytes > device_.shared_bytes_per_block()) {
    fail("a kernel needs {} KiB of shared memory, more than {} has", ceil_div(grid.shared_bytes, 1024), device_.name());
  }
  last_half_ = grid.half;
  if (rehearsing_) {
    rehearsed_grids_.push_back(grid);
    return;
  }

  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const unsigned num_attributes = !device_.modern() ? 0 : grid.cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                                  stream_,     attributes.data(),  num_attributes};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the runtime only copies from it.
  void* argument = const_cast<void*>(parameters);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace basalt::cuda
