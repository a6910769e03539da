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
  void copy(void* memory, const void* from, size_t size_bytes) override;
  void read(const void* memory, std::span<std::byte> to) override;
  void wait() override {}
  Buffer allocate_mailbox(size_t size_bytes) override { return allocate(size_bytes); }
  int32_t await_mail(const int32_t* word) override { return *word; }
};

}  // namespace basalt
