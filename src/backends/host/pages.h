#pragma once

#include "ops/operands.h"

namespace basalt {

// Zeroed memory that becomes resident as it is touched.
Buffer map_pages(size_t size_bytes);

// Memory for weights, on huge pages where the system has them: a stream of weights then seldom waits for an address to
// be translated. Small buffers share their pages, which are freed with the last of them.
class HugePageArena {
 public:
  // Zeroed, and aligned to 64 bytes.
  Buffer allocate(size_t size_bytes);

 private:
  std::weak_ptr<std::byte> chunk_;
  size_t used_bytes_ = 0;
};

}  // namespace basalt
