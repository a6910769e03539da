#pragma once

// How much of the machine this process may use. `root` is where /proc and /sys are found.

#include <cstddef>
#include <string>

namespace basalt {

// Physical cores within the affinity mask, and no more than the quota of any control group that holds the process.
int usable_cores(const std::string& root = "");

// Memory that can be had without swapping, within the limit of any such group. Cached files count as free.
size_t usable_memory_bytes(const std::string& root = "");

}  // namespace basalt
