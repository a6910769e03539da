#include "bench/limit.h"

#include <cstring>
#include <span>
#include <thread>

#include "backends/backends.h"
#include "base/timing.h"
#include "bench/gpu.h"

namespace basalt::app {
namespace {

// Reads a byte of every cache line. One core needs several streams to keep the memory busy.
void touch_lines(std::span<const std::byte> memory) {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kStreams = 8;
  const volatile std::byte* bytes = memory.data();
  const size_t stream_bytes = memory.size() / kStreams;
  for (size_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
    for (size_t stream = 0; stream < kStreams; ++stream) static_cast<void>(bytes[stream * stream_bytes + offset]);
  }
}

double time_cpu_read(size_t size_bytes, size_t num_threads) {
  const Buffer memory = make_cpu_backend(1)->allocate(size_bytes);  // In the pages that weights get.
  std::memset(memory.get(), 1, size_bytes);
  const size_t share = size_bytes / num_threads;
  const auto scan = [&] {
    std::vector<std::jthread> threads(num_threads);
    for (size_t i = 0; i < num_threads; ++i) {
      threads[i] = std::jthread(touch_lines, std::span(memory.get() + i * share, share));
    }
  };
  return time_calls(scan, [] {});
}

}  // namespace

Limit::Limit(bool on_gpu, int num_threads) {
  const size_t num_readers = num_threads > 0 ? num_threads : std::thread::hardware_concurrency();
  bytes_per_second_ =
      kUncachedBytes / (on_gpu ? time_gpu_read(kUncachedBytes) : time_cpu_read(kUncachedBytes, num_readers));
}

Figure Limit::figure() const { return {"limit_gb_per_s", "GB/s of memory bandwidth", bytes_per_second_ / 1e9}; }

std::vector<Figure> Limit::compare(double size_bytes, double seconds) const {
  const double rate = size_bytes / seconds;
  return {{"gb_per_s", "GB/s", rate / 1e9}, {"percent_of_limit", "% of the limit", 100 * rate / bytes_per_second_}};
}

}  // namespace basalt::app
