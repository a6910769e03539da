#include "backends/host/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.h"
#include "base/portable.h"

namespace basalt {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kChunkBytes = 32 * kHugePageBytes;

}  // namespace

Buffer map_pages(size_t size_bytes) {
  size_bytes = std::max<size_t>(size_bytes, 1);
  void* memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("too little memory: cannot allocate {} MiB", size_bytes >> 20);
  return {static_cast<std::byte*>(memory), [size_bytes](std::byte* mapped) { munmap(mapped, size_bytes); }};
}

Buffer map_huge_pages(size_t size_bytes) {
  Buffer mapping = map_pages(size_bytes + kHugePageBytes);
  std::byte* aligned = mapping.get() + -reinterpret_cast<uintptr_t>(mapping.get()) % kHugePageBytes;
#ifdef MADV_HUGEPAGE
  madvise(aligned, size_bytes, MADV_HUGEPAGE);
#endif
  return {std::move(mapping), aligned};
}

void read_ahead(std::span<const std::byte> mapped) {
  // Linux reads no more for one request than the device's window, which may be this small.
  constexpr ptrdiff_t kRequestBytes = 128 << 10;
  const std::byte* end = mapped.data() + mapped.size();
  const std::byte* page = mapped.data() - reinterpret_cast<uintptr_t>(mapped.data()) % sysconf(_SC_PAGESIZE);
  for (; page < end; page += kRequestBytes) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): this advice changes nothing.
    madvise(const_cast<std::byte*>(page), std::min(kRequestBytes, end - page), MADV_WILLNEED);
  }
}

Buffer HugePageArena::allocate(size_t size_bytes) {
  if (size_bytes > kChunkBytes / 4) return map_huge_pages(size_bytes);
  Buffer chunk = chunk_.lock();
  if (chunk == nullptr || used_bytes_ + size_bytes > kChunkBytes) {
    chunk_ = chunk = map_huge_pages(kChunkBytes);
    used_bytes_ = 0;
  }
  std::byte* memory = chunk.get() + used_bytes_;
  used_bytes_ += round_up(size_bytes, 64);
  return {chunk, memory};
}

}  // namespace basalt
