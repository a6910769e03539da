#include "backends/host/host_backend.h"

#include <algorithm>
#include <cstring>

#include "backends/host/limits.h"
#include "backends/host/pages.h"

namespace basalt {

size_t HostBackend::available_bytes() const { return usable_memory_bytes(); }

Buffer HostBackend::allocate(size_t size_bytes) { return map_pages(size_bytes); }

void HostBackend::zero(void* memory, size_t size_bytes) { std::memset(memory, 0, size_bytes); }

void HostBackend::write(void* memory, std::span<const std::byte> from) {
  std::ranges::copy(from, static_cast<std::byte*>(memory));
}

void HostBackend::copy(void* memory, const void* from, size_t size_bytes) { std::memcpy(memory, from, size_bytes); }

void HostBackend::read(const void* memory, std::span<std::byte> to) {
  std::copy_n(static_cast<const std::byte*>(memory), to.size(), to.data());
}

}  // namespace basalt
