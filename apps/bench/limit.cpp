#include "bench/limit.h"

#include <algorithm>
#include <span>

#include "backends/cpu/pool.h"
#include "backends/host/limits.h"
#include "backends/host/pages.h"
#include "base/timing.h"
#include "bench/gpu.h"

namespace basalt::app {
namespace {

// Reads a byte of every cache line. One core needs several streams to keep the memory busy, and some need prefetches.
void touch_lines(std::span<const std::byte> memory, bool prefetches) {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kStreams = 8;
  constexpr size_t kAheadBytes = 1024;
  const size_t stream_bytes = memory.size() / kStreams;
  for (size_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const std::byte* line = &memory[stream * stream_bytes + offset];
      if (prefetches) __builtin_prefetch(line + kAheadBytes, 0, 2);
      static_cast<void>(*static_cast<const volatile std::byte*>(line));
    }
  }
}

double time_cpu_read(size_t size_bytes, int num_threads) {
  constexpr int kItems = 1000;
  const size_t item_bytes = size_bytes / kItems;
  const Buffer memory = map_huge_pages(size_bytes);  // As weights get them.
  cpu::Pool pool(num_threads);
  const auto share = [&](const auto& body) {
    pool.for_ranges(kItems, [&](int begin, int end, int /*thread*/) {
      body(std::span(memory.get() + begin * item_bytes, (end - begin) * item_bytes));
    });
  };
  share([](std::span<std::byte> part) { std::ranges::fill(part, std::byte{1}); });
  const auto time = [&](bool prefetches) {
    return time_calls([&] { share([&](std::span<std::byte> part) { touch_lines(part, prefetches); }); }, [] {});
  };
  return std::min(time(false), time(true));
}

}  // namespace

Limit::Limit(bool on_gpu, int num_threads) {
  const int num_readers = num_threads > 0 ? num_threads : usable_cores();
  bytes_per_second_ =
      kUncachedBytes / (on_gpu ? time_gpu_read(kUncachedBytes) : time_cpu_read(kUncachedBytes, num_readers));
}

Figure Limit::figure() const { return {"limit_gb_per_s", "GB/s of memory bandwidth", bytes_per_second_ / 1e9}; }

std::vector<Figure> Limit::compare(double size_bytes, double seconds) const {
  const double rate = size_bytes / seconds;
  return {{"gb_per_s", "GB/s", rate / 1e9}, {"percent_of_limit", "% of the limit", 100 * rate / bytes_per_second_}};
}

}  // namespace basalt::app
