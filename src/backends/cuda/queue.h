#pragma once

#include <type_traits>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/tuning.h"

namespace basalt::cuda {

// What a block takes more than half of, on its multiprocessor.
enum class Half : uint8_t { kNeither, kMemory, kRegisters };

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;  // Neighbours along x that run together. More than one needs a modern GPU.
  Half half = Half::kNeither;
};

// Where an operation puts its kernels, and takes its scratch memory from.
//
// On a modern GPU a kernel may start while earlier ones still run. So every kernel calls `await_earlier_kernels`, and
// before that reads only what no kernel near it writes, and writes nothing that they use.
class Queue {
 public:
  Queue(const Device& device, const Tuning& tuning, cudaStream_t stream, std::byte* scratch)
      : device_(device), tuning_(tuning), stream_(stream), scratch_(scratch) {}

  // A queue that launches nothing, to learn `peak_scratch_bytes`.
  static Queue rehearsal(const Device& device, const Tuning& tuning);

  const Device& device() const { return device_; }
  const Tuning& tuning() const { return tuning_; }

  // The kind of block that fits beside those of the last launch.
  Half next_half() const { return last_half_ == Half::kMemory ? Half::kRegisters : Half::kMemory; }
  // For a queue that carries on where another has left off.
  Half last_half() const { return last_half_; }
  void follow(Half last_half) { last_half_ = last_half; }

  // Valid until `release_scratch`, with any contents.
  template <class T>
  T* scratch(size_t count) {
    return reinterpret_cast<T*>(take_scratch(count * sizeof(T)));
  }
  void release_scratch() { used_bytes_ = 0; }
  size_t peak_scratch_bytes() const { return peak_bytes_; }
  const std::vector<Grid>& rehearsed_grids() const { return rehearsed_grids_; }

  template <class Parameters>
  void launch(void (*kernel)(Parameters), const Grid& grid, const std::type_identity_t<Parameters>& parameters) {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &parameters);
  }

 private:
  std::byte* take_scratch(size_t size_bytes);
  void launch_untyped(const void* kernel, const Grid& grid, const void* parameters);

  const Device& device_;
  Tuning tuning_;
  cudaStream_t stream_;
  std::byte* scratch_;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
  Half last_half_ = Half::kNeither;
  bool rehearsing_ = false;
  std::vector<Grid> rehearsed_grids_;
};

}  // namespace basalt::cuda
