#pragma once

#include <chrono>
#include <functional>
#include <utility>
#include <vector>

namespace basalt {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // Also starts it again.
  double lap_seconds() { return std::exchange(*this, {}).seconds(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

double median(std::vector<double> samples);

// The median seconds of `start`, after a call to warm up. `wait` returns when the work of all calls is done.
double time_calls(const std::function<void()>& start, const std::function<void()>& wait);

}  // namespace basalt
