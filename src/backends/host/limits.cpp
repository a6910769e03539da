#include "backends/host/limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "base/fail.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace basalt {
namespace {

// Word `index` of a file, or the word after `key`. Nothing if that is missing, or a word for no limit: "max" or -1.
std::optional<int64_t> read_number(const std::string& path, std::string_view key = "", int index = 0) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && word != key && file >> word) continue;
  for (int i = 0; i < index; ++i) file >> word;
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

// The folders of the process's control groups and of their ancestors: those of version 2, and those of one controller
// of version 1. A line of the list is "number:controllers:path", with no controllers for version 2.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream list(root + "/proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(list, number, ':') && std::getline(list, controllers, ':') && std::getline(list, path);) {
    if (!controllers.empty() && str(",{},", controllers).find(str(",{},", controller)) == std::string::npos) continue;
    path += '/';
    for (size_t slash = path.find('/'); slash != std::string::npos; slash = path.find('/', slash + 1)) {
      folders.push_back(str("{}/sys/fs/cgroup/{}{}", root, controllers, path.substr(0, slash + 1)));
    }
  }
  return folders;
}

int64_t physical_cores([[maybe_unused]] const std::string& root) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<int64_t> cores;  // Each under the number of its first hardware thread.
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      cores.insert(
          read_number(str("{}/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", root, cpu)).value_or(cpu));
    }
    return std::ssize(cores);
  }
#elif defined(__APPLE__)
  int count = 0;
  size_t size = sizeof count;
  if (sysctlbyname("hw.physicalcpu", &count, &size, nullptr, 0) == 0) return count;
#endif
  return std::thread::hardware_concurrency();
}

}  // namespace

int usable_cores(const std::string& root) {
  int64_t cores = physical_cores(root);
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const std::string& group : control_groups(root, "cpu")) {
    limit(read_number(group + "cpu.max"), read_number(group + "cpu.max", "", 1));
    limit(read_number(group + "cpu.cfs_quota_us"), read_number(group + "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

size_t usable_memory_bytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = read_number(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& group : control_groups(root, "memory")) {
    const auto limit = [&](const char* limit_file, const char* usage_file, const std::string& prefix) {
      const auto cached = [&](const char* key) { return read_number(group + "memory.stat", prefix + key).value_or(0); };
      const int64_t used =
          read_number(group + usage_file).value_or(0) - cached("active_file") - cached("inactive_file");
      if (const auto most = read_number(group + limit_file))
        bytes = std::min(bytes, *most - std::max<int64_t>(used, 0));
    };
    limit("memory.max", "memory.current", "");
    limit("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace basalt
