#include "backends/cpu/pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/fail.h"
#include "base/portable.h"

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

Pool::Pool(int num_threads) : num_threads_(num_threads), shares_(num_threads) {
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

void Pool::run(int count, int period, const void* body, Call call) {
  num_unfinished_.store(count, std::memory_order_relaxed);
  const auto start_of = [&](int64_t thread) { return static_cast<int32_t>(ceil_div(count * thread, num_threads_)); };
  // The lines are requested together, since stores would wait for them one by one.
  for (Share& share : shares_) __builtin_prefetch(&share, 1);
  for (int thread = 0; Share& share : shares_) {
    share.body = body;
    share.call = call;
    share.period.store(period, std::memory_order_relaxed);
    share.unclaimed.store({start_of(thread), start_of(thread + 1)}, std::memory_order_release);
    ++thread;
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (num_sleeping_ > 0) wake_workers();

  take_part(0);
  if (poll(kCallerSpin, hwy::Pause, [&] { return num_unfinished_ == 0; })) return;
  caller_sleeps_ = true;
  for (int left = num_unfinished_; left != 0; left = num_unfinished_) num_unfinished_.wait(left);
  caller_sleeps_ = false;
}

// A worker that finds its own share refilled has been overtaken by the next loop, and starts again.
void Pool::take_part(int thread) {
  work_on(thread, thread);
  for (const Share& share : shares_) hwy::Prefetch(&share);
  for (int i = 1; i < num_threads_ && shares_[thread].unclaimed.load().empty(); ++i) {
    work_on((thread + i) % num_threads_, thread);
  }
}

void Pool::work_on(int owner, int thread) {
  Share& share = shares_[owner];
  int num_done = 0;
  for (Range rest = share.unclaimed; !rest.empty();) {
    const int size = rest.end - rest.begin;
    const int period = share.period.load(std::memory_order_relaxed);
    const int split = owner == thread ? rest.begin + std::min(ceil_div(size, 2), period - rest.begin % period)
                                      : rest.end - std::min(ceil_div(size, 4), (rest.end - 1) % period + 1);
    Range claimed = {rest.begin, split};
    Range left = {split, rest.end};
    if (owner != thread) std::swap(claimed, left);
    if (!share.unclaimed.compare_exchange_weak(rest, left)) continue;
    share.call(share.body, claimed.begin, claimed.end, thread);
    num_done += claimed.end - claimed.begin;
    rest = share.unclaimed;
  }
  if (num_done > 0 && num_unfinished_.fetch_sub(num_done) == num_done && caller_sleeps_) num_unfinished_.notify_one();
}

void Pool::serve(int thread) {
  const auto wanted = [&] { return !shares_[thread].unclaimed.load().empty() || stopping_; };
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
