#pragma once

// Keys, values and block keys live in pages of kPageSize positions. A page has the same number in every layer.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/allocator.h"
#include "model/geometry.h"

namespace basalt::model {

// The caches of all layers, for any number of sequences.
class PagePool {
 public:
  struct Layer {
    std::byte* cache = nullptr;
    std::byte* block_keys = nullptr;
  };

  // With room for `num_positions`, rounded up to whole pages.
  PagePool(const Geometry& geometry, int num_positions, Type cache_type, const Backend& backend, Allocator& allocator);

  Type cache_type() const { return cache_type_; }
  const Layer& layer(size_t index) const { return layers_[index]; }

  // A page with any contents. Throws if none is free.
  int32_t take();
  void give_back(int32_t page) { free_pages_.push_back(page); }

 private:
  Type cache_type_;
  std::vector<Layer> layers_;
  // The page given back last is taken first, so that a host touches no more memory than it must.
  std::vector<int32_t> free_pages_;
};

// The pages that one sequence holds, and their table in the back end's memory.
class PageTable {
 public:
  // The pool and the back end outlive it.
  PageTable(PagePool& pool, Backend& backend, Pages pages) : pool_(pool), backend_(backend), pages_(pages) {}
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;
  ~PageTable() { shrink(0); }

  // Takes pages for the first `num_positions`, or for as many as the table holds. Throws if the pool runs out.
  void reserve(size_t num_positions);
  // Gives back the pages that the first `num_positions` do not need.
  void shrink(size_t num_positions);

 private:
  PagePool& pool_;
  Backend& backend_;
  Pages pages_;
  std::vector<int32_t> held_;
  size_t num_written_ = 0;  // Of those, to the table.
};

}  // namespace basalt::model
