#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>
#include <thread>
#include <vector>

namespace basalt::cpu {

// Threads that share loops with their caller.
//
// A loop is dealt out in equal shares. Each thread claims shrinking ranges from the front of its own, which costs no
// traffic between cores, and then from the back of the others'. There is no barrier: a loop ends when its items are
// done, so a thread that has lost its core delays the others only by the range that it holds. Between the loops of a
// program the workers spin, which makes the program one parallel region; soon after its end they sleep.
class Pool {
 public:
  // The caller counts as one of the threads, number 0.
  explicit Pool(int num_threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int num_threads() const { return num_threads_; }
  int num_sleeping() const { return num_sleeping_.load(); }

  // Calls `body(begin, end, thread)` on ranges that cover [0, count) once, and returns when all have returned. No range
  // crosses a multiple of `period`. The body neither throws nor starts a loop.
  template <class Body>
  void for_ranges(int count, const Body& body, int period = INT_MAX) {
    const auto by_periods = [&body, period](int begin, int end, int thread) {
      while (begin < end) {
        const int size = std::min(end - begin, period - begin % period);
        body(begin, begin + size, thread);
        begin += size;
      }
    };
    if (count <= 1 || num_threads_ == 1) return by_periods(0, count, 0);
    run(count, period, &by_periods, [](const void* erased, int begin, int end, int thread) {
      (*static_cast<decltype(&by_periods)>(erased))(begin, end, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int begin, int end, int thread);

  // Enough to keep apart the pairs of cache lines that processors fetch together.
  static constexpr int kApart = 128;

  struct alignas(8) Range {
    int32_t begin;
    int32_t end;

    bool empty() const { return begin == end; }
  };

  // A thread reads `body` and `call` only while it holds a range, which keeps the caller in `run`.
  struct alignas(kApart) Share {
    std::atomic<Range> unclaimed = Range{0, 0};
    const void* body = nullptr;
    Call call = nullptr;
    std::atomic<int> period = 1;  // Read before a claim, so it may be that of another loop.
  };

  void run(int count, int period, const void* body, Call call);
  void take_part(int thread);
  void work_on(int owner, int thread);
  void serve(int thread);
  void wake_workers();
  void stop();

  alignas(kApart) std::atomic<int> num_unfinished_ = 0;
  std::atomic<bool> caller_sleeps_ = false;

  alignas(kApart) std::atomic<int> num_sleeping_ = 0;
  std::atomic<int> alarm_ = 0;
  std::atomic<bool> stopping_ = false;
  int num_threads_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
};

}  // namespace basalt::cpu
