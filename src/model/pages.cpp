#include "model/pages.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace basalt::model {

PagePool::PagePool(const Geometry& geometry, int num_positions, Type cache_type, const Backend& backend,
                   Allocator& allocator)
    : cache_type_(cache_type), free_pages_(ceil_div(num_positions, kPageSize)) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  const auto take_pages = [&](Type type, size_t numbers_per_page) {
    return allocator.take<std::byte>(backend.cache_bytes(type, numbers_per_page) * free_pages_.size());
  };
  for (const LayerGeometry& sizes : geometry.all_layers()) {
    Layer& layer = layers_.emplace_back();
    if (!sizes.recurrent) layer.cache = take_pages(cache_type, geometry.attention.numbers_per_page());
    if (sizes.block_size != 0) {
      SelectBlocks indexer = geometry.indexer;
      indexer.selection.block_size = sizes.block_size;
      layer.block_keys = take_pages(SelectBlocks::kCacheType, indexer.numbers_per_page());
    }
  }
}

int32_t PagePool::take() {
  if (free_pages_.empty()) fail("the cache of keys and values is full");
  const int32_t page = free_pages_.back();
  free_pages_.pop_back();
  return page;
}

void PageTable::reserve(size_t num_positions) {
  const size_t count = std::min<size_t>(ceil_div(num_positions, kPageSize), pages_.count);
  while (held_.size() < count) held_.push_back(pool_.take());
  if (num_written_ == held_.size()) return;
  backend_.write(pages_.table + num_written_, std::as_bytes(std::span(held_).subspan(num_written_)));
  num_written_ = held_.size();
}

void PageTable::shrink(size_t num_positions) {
  for (; held_.size() > ceil_div(num_positions, kPageSize); held_.pop_back()) pool_.give_back(held_.back());
  num_written_ = std::min(num_written_, held_.size());
}

}  // namespace basalt::model
