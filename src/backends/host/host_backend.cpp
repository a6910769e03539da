#include "backends/host/host_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/fail.h"

namespace basalt {

size_t HostBackend::available_bytes() const { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize(); }

Buffer HostBackend::allocate(size_t size_bytes) {
  size_bytes = std::max<size_t>(size_bytes, 1);
  void* memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("too little memory: cannot allocate {} MiB", size_bytes >> 20);
  return {static_cast<std::byte*>(memory), [size_bytes](std::byte* mapped) { munmap(mapped, size_bytes); }};
}

void HostBackend::zero(void* memory, size_t size_bytes) { std::memset(memory, 0, size_bytes); }

void HostBackend::write(void* memory, std::span<const std::byte> from) {
  std::ranges::copy(from, static_cast<std::byte*>(memory));
}

void HostBackend::read(const void* memory, std::span<std::byte> to) {
  std::copy_n(static_cast<const std::byte*>(memory), to.size(), to.data());
}

}  // namespace basalt
