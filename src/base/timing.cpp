#include "base/timing.h"

#include <algorithm>

namespace basalt {
namespace {

// A sample is long enough to hide the launch and the wait. Slow work gets the fewest.
constexpr double kSampleSeconds = 0.003;
constexpr double kTotalSeconds = 0.1;
constexpr size_t kFewestSamples = 3;
constexpr size_t kMostSamples = 9;

}  // namespace

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

double time_calls(const std::function<void()>& start, const std::function<void()>& wait) {
  const auto sample = [&](int calls) {
    const Stopwatch stopwatch;
    for (int call = 0; call < calls; ++call) start();
    wait();
    return stopwatch.seconds() / calls;
  };
  sample(1);
  const Stopwatch total;
  std::vector<double> samples = {sample(1)};
  const int calls = 1 + static_cast<int>(kSampleSeconds / samples[0]);
  if (calls > 1) samples.clear();
  while (samples.size() < (total.seconds() < kTotalSeconds ? kMostSamples : kFewestSamples)) {
    samples.push_back(sample(calls));
  }
  return median(samples);
}

}  // namespace basalt
