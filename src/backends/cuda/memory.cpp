#include "backends/cuda/memory.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "backends/cuda/packed.h"
#include "base/fail.h"

namespace basalt::cuda {
namespace {

constexpr size_t kSlabBytes = size_t{128} << 20;
constexpr size_t kLargestInSlab = size_t{32} << 20;
constexpr size_t kAlignment = 256;
constexpr size_t kPieceBytes = size_t{64} << 20;
constexpr size_t kBytesPerThread = size_t{2} << 20;
constexpr size_t kMaxThreads = 8;

void copy_in_parallel(std::byte* to, const std::byte* from, size_t size_bytes) {
  const size_t available = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMaxThreads);
  const size_t share = std::max(ceil_div(size_bytes, available), kBytesPerThread);
  const auto copy = [=](size_t first) { std::memcpy(to + first, from + first, std::min(share, size_bytes - first)); };
  std::vector<std::jthread> threads;
  for (size_t first = share; first < size_bytes; first += share) threads.emplace_back(copy, first);
  copy(0);
}

}  // namespace

Buffer Allocator::allocate(size_t size_bytes) {
  if (size_bytes > kLargestInSlab) return allocate_device(size_bytes);
  size_bytes = round_up(size_bytes, kAlignment);
  std::erase_if(slabs_, [](const Slab& slab) { return slab.memory.expired(); });
  auto slab =
      std::ranges::find_if(slabs_, [&](const Slab& other) { return other.used_bytes + size_bytes <= kSlabBytes; });
  Buffer memory = slab != slabs_.end() ? slab->memory.lock() : allocate_device(kSlabBytes);
  if (slab == slabs_.end()) slab = slabs_.insert(slab, {memory, 0});
  std::byte* start = memory.get() + slab->used_bytes;
  slab->used_bytes += size_bytes;
  return {std::move(memory), start};
}

Uploader::Uploader(cudaStream_t stream) : stream_(stream), staging_(allocate_device(kPieceBytes)) {
  for (Pinned& pinned : pinned_) {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kPieceBytes), "pin host memory");
    pinned.memory.reset(memory);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    pinned.copied.reset(event);
  }
}

// A piece is whole matrices, or whole tiles of one.
void Uploader::pack(Queue& queue, const TensorView& tensor, std::byte* out) {
  const auto max_rows =
      static_cast<int64_t>(kPieceBytes / row_bytes(tensor.type, tensor.columns)) / kTileRows * kTileRows;
  if (max_rows == 0) fail("a matrix of {} columns is too wide for the GPU", tensor.columns);
  const int64_t max_count = std::max<int64_t>(max_rows / tensor.rows, 1);
  for (int64_t matrix = 0; matrix < tensor.count; matrix += max_count) {
    for (int64_t row = 0; row < tensor.rows; row += max_rows) {
      const TensorView piece{tensor.type, tensor.columns, std::min(max_rows, tensor.rows - row),
                             std::min(max_count, tensor.count - matrix), tensor.row(matrix * tensor.rows + row)};
      pack_piece(queue, piece, out);
      out += packed_bytes(piece);
    }
  }
}

void Uploader::pack_piece(Queue& queue, TensorView piece, std::byte* out) {
  const Pinned& pinned = pinned_[num_pieces_++ % pinned_.size()];
  check(cudaEventSynchronize(pinned.copied.get()), "copy weights");
  copy_in_parallel(static_cast<std::byte*>(pinned.memory.get()), piece.data, piece.size_bytes());
  check(cudaMemcpyAsync(staging_.get(), pinned.memory.get(), piece.size_bytes(), cudaMemcpyHostToDevice, stream_),
        "copy weights");
  check(cudaEventRecord(pinned.copied.get(), stream_), "copy weights");
  piece.data = staging_.get();
  cuda::pack(queue, piece, out);
}

}  // namespace basalt::cuda
