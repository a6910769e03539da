#pragma once

#include <cstddef>
#include <vector>

#include "bench/report.h"

namespace basalt::app {

inline constexpr size_t kUncachedBytes = 1'000'000'000;  // More than any cache holds.

// The rate at which a device reads its memory, with no arithmetic and none of the kernels under test.
class Limit {
 public:
  // With 0 threads, the CPU reads on every core.
  Limit(bool on_gpu, int num_threads);

  Figure figure() const;
  // The rate of some work, and its share of the limit.
  std::vector<Figure> compare(double size_bytes, double seconds) const;

 private:
  double bytes_per_second_;
};

}  // namespace basalt::app
