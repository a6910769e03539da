#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace basalt {

struct TokenRange {
  int first = 0;
  int count = 0;

  bool operator==(const TokenRange&) const = default;
};

// The part of the vocabulary that an MTP layer guesses from, since the whole head would cost more than the layer.
//
// A vocabulary is ordered by frequency and largely by script, so a text keeps to a few of its pages. The list has the
// quarter of the pages that recent tokens fell in most, and every other page whose drafts repay reading it.
class Shortlist {
 public:
  static constexpr int kPageSize = 8192;

  // `head_share` is the head's part of the bytes that decoding a token reads.
  Shortlist(int vocabulary_size, double head_share);

  void observe(std::span<const int32_t> tokens);

  // Returns whether the list has changed, which it does only for a clear gain. `acceptance` is that of the drafts.
  bool revise(double acceptance);

  // In rising order, with gaps between them.
  std::vector<TokenRange> ranges() const;

 private:
  int vocabulary_size_;
  double page_cost_;
  std::vector<double> counts_;
  std::vector<int> pages_;  // In rising order.
  size_t least_pages_;
  size_t num_unrevised_ = 0;
};

}  // namespace basalt
