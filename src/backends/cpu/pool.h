#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace basalt::cpu {

// Threads that share loops with their caller.
//
// There is no barrier: threads claim shrinking ranges of a loop, and it ends when its items are done. So a thread that
// has lost its core delays the others only by the range that it holds. Between the loops of a program the workers
// spin, which makes the program one parallel region; soon after its end they sleep.
class Pool {
 public:
  // The caller counts as one of the threads, number 0.
  explicit Pool(int num_threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int num_threads() const { return num_threads_; }
  int num_sleeping() const { return num_sleeping_.load(); }

  // Calls `body(begin, end, thread)` on ranges that cover [0, count) once, and returns when all have returned. The
  // body neither throws nor starts a loop.
  template <class Body>
  void for_ranges(int count, const Body& body) {
    if (count <= 0) return;
    if (count == 1 || num_threads_ == 1) return body(0, count, 0);
    run(count, &body, [](const void* erased, int begin, int end, int thread) {
      (*static_cast<const Body*>(erased))(begin, end, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int begin, int end, int thread);

  struct alignas(8) Range {
    int32_t begin;
    int32_t end;
  };

  void run(int count, const void* body, Call call);
  void take_part(int thread);
  void serve(int thread);
  void wake_workers();
  void stop();

  // Enough to keep apart the pairs of cache lines that processors fetch together.
  static constexpr int kApart = 128;

  // A thread reads `body_` and `call_` only while it holds a range, which keeps the caller in `run`.
  alignas(kApart) std::atomic<Range> unclaimed_ = Range{0, 0};
  const void* body_ = nullptr;
  Call call_ = nullptr;

  alignas(kApart) std::atomic<int> num_unfinished_ = 0;
  std::atomic<bool> caller_sleeps_ = false;

  alignas(kApart) std::atomic<int> num_sleeping_ = 0;
  std::atomic<int> alarm_ = 0;
  std::atomic<bool> stopping_ = false;
  int num_threads_;
  std::vector<std::thread> workers_;
};

}  // namespace basalt::cpu
