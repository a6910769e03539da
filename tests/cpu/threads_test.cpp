// The pool, and the limits that give it its size.

#include <algorithm>
#include <atomic>

#include "backends/cpu/pool.h"
#include "backends/host/limits.h"
#include "base/fail.h"
#include "gguf/scratch.h"

namespace basalt {
namespace {

// A pool that is wrong makes this hang, and the test program time out.
template <class Condition>
void await(const Condition& condition) {
  while (!condition()) std::this_thread::yield();
}

TEST(Pool, DoesEveryItemOnceAndShowsItsWritesToTheNextLoop) {
  for (const int num_threads : {1, 2, 9}) {
    cpu::Pool pool(num_threads);
    std::vector<int> visits(200);
    std::vector<int> expected(visits.size());
    std::vector<int> by_thread(num_threads);
    int total = 0;
    for (int loop = 0; loop < 5000; ++loop) {
      const int count = loop * 37 % 201;
      pool.for_ranges(count, [&](int begin, int end, int thread) {
        for (int i = begin; i < end; ++i) ++visits[i];
        by_thread.at(thread) += end - begin;
      });
      for (int i = 0; i < count; ++i) ++expected[i];
      ASSERT_EQ(visits, expected);
      total += count;
    }
    for (const int count : by_thread) total -= count;
    EXPECT_EQ(total, 0);
  }
}

TEST(Pool, IdleWorkersSleepAndAllWakeForWork) {
  constexpr int kThreads = 4;
  cpu::Pool pool(kThreads);
  for (int round = 0; round < 3; ++round) {
    await([&] { return pool.num_sleeping() == kThreads - 1; });
    std::atomic<int> present = 0;
    pool.for_ranges(kThreads, [&](int /*begin*/, int /*end*/, int thread) {
      present |= 1 << thread;
      await([&] { return present == (1 << kThreads) - 1; });
    });
    EXPECT_EQ(present, (1 << kThreads) - 1);
  }
}

TEST(Pool, OthersFinishWhatAStalledThreadHasNotClaimed) {
  constexpr int kItems = 1000;
  cpu::Pool pool(2);
  std::atomic<int> num_done = 0;
  int num_held = 0;
  pool.for_ranges(kItems, [&](int begin, int end, int /*thread*/) {
    if (begin == 0) {
      num_held = end;
      await([&] { return num_done == kItems - end; });
    }
    num_done += end - begin;
  });
  EXPECT_LE(num_held, kItems / 4);
}

// A folder that stands in for /proc and /sys.
class Limits : public testing::Test {
 protected:
  void set(const std::string& path, const std::string& contents) {
    std::filesystem::create_directories(std::filesystem::path(root_ / path).parent_path());
    save_file(root_ / path, contents + "\n");
  }

  int cores() const { return usable_cores(root_.path()); }
  size_t memory_bytes() const { return usable_memory_bytes(root_.path()); }

 private:
  ScratchFolder root_;
};

TEST_F(Limits, CoresKeepToTheQuotaOfAnyAncestor) {
  const int all = cores();
  set("proc/self/cgroup", "0::/user slice/job");
  set("sys/fs/cgroup/user slice/job/cpu.max", "max 100000");
  EXPECT_EQ(cores(), all);
  set("sys/fs/cgroup/user slice/cpu.max", "250000 100000");
  EXPECT_EQ(cores(), std::min(all, 2));
  set("sys/fs/cgroup/cpu.max", "50000 100000");
  EXPECT_EQ(cores(), 1);

  set("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/job");
  set("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000");
  set("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cores(), all);
  set("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000");
  EXPECT_EQ(cores(), 1);
}

#ifdef __linux__
TEST_F(Limits, HardwareThreadsOfOneCoreCountOnce) {
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    set(str("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu), "0-1023");
  }
  EXPECT_EQ(cores(), 1);
}
#endif

TEST_F(Limits, MemoryIsTheLeastLeftAndCachedFilesAreFree) {
  set("proc/meminfo", "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable: 1000 kB");
  set("proc/self/cgroup", "3:memory:/old\n0::/job");
  set("sys/fs/cgroup/job/memory.max", "max");
  EXPECT_EQ(memory_bytes(), 1024000U);

  set("sys/fs/cgroup/job/memory.max", "900000");
  set("sys/fs/cgroup/job/memory.current", "800000");
  set("sys/fs/cgroup/job/memory.stat", "anon 500000\ninactive_file 200000\nactive_file 100000");
  EXPECT_EQ(memory_bytes(), 400000U);

  set("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "300000");
  set("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "350000");
  EXPECT_EQ(memory_bytes(), 0U);
}

}  // namespace
}  // namespace basalt
