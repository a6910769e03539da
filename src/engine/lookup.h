#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/rate.h"

namespace basalt {

// Drafts from earlier text: what followed the longest earlier match of the last tokens.
//
// Each new token shows whether the draft for it would have been right. So the chances are learned from every token,
// at no cost, even while no draft is verified.
class Lookup {
 public:
  struct Drafts {
    std::vector<int32_t> tokens;
    std::vector<double> chances;  // Of each being right, if those before it are.
  };

  explicit Lookup(std::span<const int32_t> prompt);

  void push(int32_t token);

  // None if nothing matches.
  Drafts draft(int count) const;

 private:
  static constexpr int kNumStrengths = 6;

  void index_last();
  void find_match();
  uint32_t hash_before(size_t end) const;
  double chance(int match_length) const;

  std::vector<int32_t> tokens_;
  // Chains of the places that follow each pair of tokens, the latest first. 0 ends a chain.
  std::vector<uint32_t> latest_;
  std::vector<uint32_t> previous_;
  size_t source_ = 0;  // The place after the match.
  int match_length_ = 0;
  std::array<Rate, kNumStrengths> rates_;
};

}  // namespace basalt
