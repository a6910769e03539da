#pragma once

#include <cstddef>
#include <vector>

#include "ops/backend.h"

namespace basalt::model {

// Owns arrays in a back end's memory. Without a back end it only counts their bytes, so the code that allocates is also
// the code that plans.
class Allocator {
 public:
  Allocator() = default;
  explicit Allocator(Backend& backend) : backend_(&backend) {}

  // Zeroed. Null if the array is empty or only counted.
  template <class T>
  T* take(size_t count) {
    size_bytes_ += count * sizeof(T);
    if (backend_ == nullptr || count == 0) return nullptr;
    return reinterpret_cast<T*>(buffers_.emplace_back(backend_->allocate(count * sizeof(T))).get());
  }

  size_t size_bytes() const { return size_bytes_; }

 private:
  Backend* backend_ = nullptr;
  std::vector<Buffer> buffers_;
  size_t size_bytes_ = 0;
};

}  // namespace basalt::model
