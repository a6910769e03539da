#include "engine/lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/portable.h"

namespace basalt {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kLongestMatch = 32;  // Longer ones are no surer.
constexpr int kMaxCandidates = 64;
constexpr size_t kNumChains = 1 << 16;

// For matches of 2, 3, 4, 8, 16 and 32 tokens.
constexpr std::array kPriors = {0.15, 0.25, 0.45, 0.7, 0.85, 0.93};

int strength_of(int match_length) {
  const unsigned length = std::min(match_length, kLongestMatch);
  return length == kShortestMatch ? 0 : std::bit_width(length) - 1;
}

}  // namespace

Lookup::Lookup(std::span<const int32_t> prompt) : latest_(kNumChains) {
  static_assert(kPriors.size() == kNumStrengths);
  for (const int32_t token : prompt) {
    index_last();
    tokens_.push_back(token);
  }
  find_match();
}

void Lookup::push(int32_t token) {
  if (match_length_ > 0) {
    const bool is_right = tokens_[source_++] == token;
    rates_.at(strength_of(match_length_)).record(is_right);
    match_length_ = is_right ? std::min(match_length_ + 1, kLongestMatch) : 0;
  }
  index_last();
  tokens_.push_back(token);
  find_match();
}

// A match that reaches the end goes on in the drafts themselves.
Lookup::Drafts Lookup::draft(int count) const {
  Drafts drafts;
  for (int i = 0; i < count && match_length_ > 0; ++i) {
    const size_t place = source_ + i;
    drafts.tokens.push_back(place < tokens_.size() ? tokens_[place] : drafts.tokens[place - tokens_.size()]);
    drafts.chances.push_back(chance(match_length_ + i));
  }
  return drafts;
}

// Adds the place that the next token will have.
void Lookup::index_last() {
  const size_t place = tokens_.size();
  previous_.push_back(place < kShortestMatch ? 0 : std::exchange(latest_[hash_before(place)], place));
}

void Lookup::find_match() {
  const size_t end = tokens_.size();
  size_t place = end < kShortestMatch ? 0 : latest_[hash_before(end)];
  for (int i = 0; i < kMaxCandidates && place != 0 && match_length_ < kLongestMatch; ++i, place = previous_[place]) {
    size_t length = 0;
    while (length < std::min<size_t>(place, kLongestMatch) &&
           tokens_[place - 1 - length] == tokens_[end - 1 - length]) {
      ++length;
    }
    if (length < kShortestMatch || std::cmp_less_equal(length, match_length_)) continue;
    source_ = place;
    match_length_ = static_cast<int>(length);
  }
}

uint32_t Lookup::hash_before(size_t end) const {
  return mix_bits(static_cast<uint64_t>(tokens_[end - 2]) << 32 | tokens_[end - 1]) % kNumChains;
}

double Lookup::chance(int match_length) const {
  const int strength = strength_of(match_length);
  return rates_.at(strength).chance(kPriors.at(strength));
}

}  // namespace basalt
