#pragma once

#include "ops/backend.h"

namespace basalt {

// The memory of a back end that computes on the host.
class HostBackend : public Backend {
 public:
  size_t available_bytes() const override;
  Buffer allocate(size_t size_bytes) override;
  void zero(void* memory, size_t size_bytes) override;
  void write(void* memory, std::span<const std::byte> from) override;
  void read(const void* memory, std::span<std::byte> to) override;
};

}  // namespace basalt
