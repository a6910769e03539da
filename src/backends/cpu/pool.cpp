#include "backends/cpu/pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/fail.h"

namespace basalt::cpu {
namespace {

using std::chrono::microseconds;

// A worker without a range holds up nobody, so it soon offers its core to whoever else wants it. The caller never
// does, since all would wait for its return; it sleeps instead, which frees its core for a worker that has lost one.
constexpr microseconds kWorkerSpin{20};
constexpr microseconds kWorkerYield{500};
constexpr microseconds kCallerSpin{100};

// Whether `ready()` came true within the limit.
template <class Ready>
bool poll(microseconds limit, void (*relax)(), const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  do {
    relax();
    if (ready()) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Pool::Pool(int num_threads) : num_threads_(num_threads) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", num_threads, error.what());
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  wake_workers();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::wake_workers() {
  ++alarm_;
  alarm_.notify_all();
}

void Pool::run(int count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  num_unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = Range{0, count};
  if (num_sleeping_ > 0) wake_workers();

  take_part(0);
  if (poll(kCallerSpin, hwy::Pause, [&] { return num_unfinished_ == 0; })) return;
  caller_sleeps_ = true;
  for (int left = num_unfinished_; left != 0; left = num_unfinished_) num_unfinished_.wait(left);
  caller_sleeps_ = false;
}

void Pool::take_part(int thread) {
  int num_done = 0;
  for (Range rest = unclaimed_; rest.begin < rest.end;) {
    const int end = rest.begin + std::max(1, (rest.end - rest.begin) / (2 * num_threads_));
    if (!unclaimed_.compare_exchange_weak(rest, {end, rest.end})) continue;
    call_(body_, rest.begin, end, thread);
    num_done += end - rest.begin;
    rest = unclaimed_;
  }
  if (num_done > 0 && num_unfinished_.fetch_sub(num_done) == num_done && caller_sleeps_) num_unfinished_.notify_one();
}

void Pool::serve(int thread) {
  const auto wanted = [&] {
    const Range rest = unclaimed_;
    return rest.begin < rest.end || stopping_;
  };
  while (!stopping_) {
    take_part(thread);
    if (poll(kWorkerSpin, hwy::Pause, wanted) || poll(kWorkerYield, std::this_thread::yield, wanted)) continue;
    const int alarm = alarm_;
    ++num_sleeping_;
    if (!wanted()) alarm_.wait(alarm);
    --num_sleeping_;
  }
}

}  // namespace basalt::cpu
