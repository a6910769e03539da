#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "base/portable.h"

namespace basalt::model {

// Calls work(begin, end) for the slices of [0, size), on as many cores as there are slices. A single slice starts no
// thread. It is for host work of milliseconds, which needs no pool. `work` does not throw.
template <class Work>
void for_each_slice(size_t size, size_t slice_size, const Work& work) {
  if (size <= slice_size) return work(0, size);
  std::atomic<size_t> next = 0;
  const auto take_slices = [&] {
    for (size_t begin = next.fetch_add(slice_size); begin < size; begin = next.fetch_add(slice_size)) {
      work(begin, std::min(begin + slice_size, size));
    }
  };
  std::vector<std::jthread> threads(
      std::clamp<size_t>(std::thread::hardware_concurrency(), 1, ceil_div(size, slice_size)));
  for (std::jthread& thread : threads) thread = std::jthread(take_slices);
}

}  // namespace basalt::model
