#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "ops/operands.h"

namespace basalt::cuda {

// Throws "CUDA cannot ACTION: REASON" unless `status` is success.
void check(cudaError_t status, std::string_view action);

Buffer allocate_device(size_t size_bytes);

struct KernelFeatures {
  bool modern = false;     // Early launch and bulk copies: sm_90 and later.
  bool has_wgmma = false;  // Warpgroup products: sm_90a alone.
};

// Throws if there is no GPU, or this build has no code for it.
KernelFeatures kernel_features();

inline constexpr int kMaxCluster = 8;

// How many clusters of `size` blocks a modern GPU runs at once, if each block takes `shared_bytes`.
int count_clusters(int size, int shared_bytes);

// What kernels and their plans need to know of the current GPU, and the codebooks in its memory.
class Device {
 public:
  // `portable` keeps to the instructions and shared memory of sm_86 on any GPU, so that one card can test both paths.
  explicit Device(bool portable);

  const std::string& name() const { return name_; }
  int num_multiprocessors() const { return num_multiprocessors_; }
  int shared_bytes_per_block() const { return shared_bytes_per_block_; }

  // How many clusters of `size` blocks fit with a block to a multiprocessor. Only a modern GPU has larger ones than 1.
  int num_clusters(int size) const { return num_clusters_[size]; }

  bool modern() const { return features_.modern; }
  bool has_wgmma() const { return features_.has_wgmma; }

  // A grid format's table, or null. It has a word for each code, and then eight levels. For codes of four weights a
  // word holds their magnitudes. For codes of eight it holds a nibble for each, which selects one of the first four
  // levels; the last four are the same with the other sign, or the other nudge. That halves the bank conflicts of a
  // look-up, and one permutation applies the signs.
  const uint32_t* grid(Type type) const { return grids_[static_cast<size_t>(type)]; }

  // Zeros, with which the blocks of a kernel count their arrivals. The last to arrive leaves zero again.
  static constexpr int kNumCounters = 1 << 17;
  unsigned* counters() const { return reinterpret_cast<unsigned*>(counters_.get()); }

 private:
  std::string name_;
  int num_multiprocessors_ = 0;
  int shared_bytes_per_block_ = 0;
  std::array<int, kMaxCluster + 1> num_clusters_ = {};
  KernelFeatures features_;
  Buffer counters_;
  std::vector<Buffer> grid_memory_;
  std::array<const uint32_t*, 256> grids_ = {};
};

}  // namespace basalt::cuda
