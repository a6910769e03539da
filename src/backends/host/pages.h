#pragma once

#include <span>

#include "ops/operands.h"

namespace basalt {

// Zeroed memory that becomes resident as it is touched.
Buffer map_pages(size_t size_bytes);

// The same on huge pages, where the system has them: a stream of reads then seldom waits for an address to be
// translated. A last part of a huge page gets small pages, and so takes no more than its size.
Buffer map_huge_pages(size_t size_bytes);

// Starts to read a part of a mapped file from its disk, unless it is cached.
void read_ahead(std::span<const std::byte> mapped);

// Memory for weights, on huge pages. Small buffers share their pages, which are freed with the last of them.
class HugePageArena {
 public:
  // Zeroed, and aligned to 64 bytes.
  Buffer allocate(size_t size_bytes);

 private:
  std::weak_ptr<std::byte> chunk_;
  size_t used_bytes_ = 0;
};

}  // namespace basalt
