#include "engine/shortlist.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/portable.h"

namespace basalt {
namespace {

constexpr size_t kLeastPages = 4;
constexpr size_t kRevisionTokens = 16;
constexpr size_t kMemoryTokens = 512;
constexpr double kPriorTokens = 32;  // On the first page. Later pages have fewer, as by Zipf's law.
constexpr double kLeastGain = 0.005;

}  // namespace

Shortlist::Shortlist(int vocabulary_size, double head_share)
    : vocabulary_size_(vocabulary_size),
      page_cost_(head_share * kPageSize / vocabulary_size),
      counts_(ceil_div(vocabulary_size, kPageSize)),
      pages_(std::min(counts_.size(), std::max(kLeastPages, ceil_div(counts_.size(), 4)))),
      least_pages_(pages_.size()) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

void Shortlist::observe(std::span<const int32_t> tokens) {
  for (const int32_t token : tokens.last(std::min(tokens.size(), 8 * kMemoryTokens))) {
    for (double& count : counts_) count *= 1 - 1.0 / kMemoryTokens;
    counts_[token / kPageSize] += 1;
  }
  num_unrevised_ += tokens.size();
}

bool Shortlist::revise(double acceptance) {
  if (num_unrevised_ < kRevisionTokens) return false;
  num_unrevised_ = 0;

  // What a page adds to the tokens of a step, less what it adds to the time, both as shares.
  std::vector<double> gains = counts_;
  for (size_t page = 0; page < gains.size(); ++page) gains[page] += kPriorTokens / std::pow(page + 1, 2);
  const double total = std::accumulate(gains.begin(), gains.end(), 0.0);
  for (double& gain : gains) gain = acceptance * gain / total - page_cost_;
  const auto gain_of = [&](int page) { return gains[page]; };
  const auto worth = [&](const std::vector<int>& pages) {
    return std::transform_reduce(pages.begin(), pages.end(), 0.0, std::plus{}, gain_of);
  };

  std::vector<int> best(gains.size());
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, std::greater{}, gain_of);
  while (best.size() > least_pages_ && gain_of(best.back()) <= 0) best.pop_back();
  if (worth(best) - worth(pages_) < kLeastGain) return false;
  std::ranges::sort(best);
  pages_ = best;
  return true;
}

std::vector<TokenRange> Shortlist::ranges() const {
  std::vector<TokenRange> ranges;
  for (const int page : pages_) {
    const int first = page * kPageSize;
    if (ranges.empty() || ranges.back().first + ranges.back().count != first) ranges.push_back({first, 0});
    ranges.back().count += std::min(kPageSize, vocabulary_size_ - first);
  }
  return ranges;
}

}  // namespace basalt
