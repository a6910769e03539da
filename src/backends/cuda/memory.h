#pragma once

#include <array>
#include <vector>

#include "backends/cuda/queue.h"

namespace basalt::cuda {

// Owns a handle of the CUDA runtime.
template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};
template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

// Device memory. The driver rounds each allocation up to 2 MiB, so small ones share slabs.
class Allocator {
 public:
  Buffer allocate(size_t size_bytes);

 private:
  struct Slab {
    std::weak_ptr<std::byte> memory;
    size_t used_bytes;
  };

  std::vector<Slab> slabs_;
};

// Brings weights from host memory to the GPU in pieces, through pinned buffers that several threads fill while the
// piece before is copied and packed.
class Uploader {
 public:
  explicit Uploader(cudaStream_t stream);

  void pack(Queue& queue, const TensorView& tensor, std::byte* out);

 private:
  struct Pinned {
    Owned<void*, cudaFreeHost> memory;
    Owned<cudaEvent_t, cudaEventDestroy> copied;
  };

  void pack_piece(Queue& queue, TensorView piece, std::byte* out);

  cudaStream_t stream_;
  std::array<Pinned, 2> pinned_;
  Buffer staging_;
  size_t num_pieces_ = 0;
};

}  // namespace basalt::cuda
