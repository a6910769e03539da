#include "text/merges.h"

#include <algorithm>
#include <bit>
#include <string>

#include "base/fail.h"
#include "base/portable.h"
#include "gguf/metadata.h"

namespace basalt {
namespace {

constexpr uint64_t kNoPair = UINT64_MAX;

uint64_t hash_pair(int32_t left, int32_t right) { return mix_bits(static_cast<uint64_t>(left) << 32 | right); }
uint8_t filter_bit(uint64_t hash) { return 1 << (hash >> 61); }

}  // namespace

Merges::Merges(const gguf::Metadata& metadata, const Vocabulary& vocabulary) {
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = vocabulary.find_ordinary(std::string(1, static_cast<char>(byte)));
  }
  const std::vector<std::string_view> rules = metadata.strings("tokenizer.ggml.merges");
  results_.reserve(rules.size());
  std::vector<Slot> pairs;
  pairs.reserve(rules.size());
  std::string bytes;
  for (size_t index = 0; index < rules.size(); ++index) {
    const size_t space = rules[index].find(' ');
    if (space == std::string_view::npos) fail("merge {} of the tokenizer is not a pair of tokens", index);
    bytes.clear();
    append_spelled_bytes(bytes, rules[index].substr(0, space));
    const size_t left_size = bytes.size();
    append_spelled_bytes(bytes, rules[index].substr(space + 1));

    const auto find = [&](std::string_view piece) {
      const int32_t token = vocabulary.find_ordinary(piece);
      if (token == kNoToken && vocabulary.find_added(piece) == kNoToken) {
        fail("merge {} of the tokenizer names a token that is not in the vocabulary", index);
      }
      return token;
    };
    const int32_t left = find(std::string_view(bytes).substr(0, left_size));
    const int32_t right = find(std::string_view(bytes).substr(left_size));
    // Training numbers tokens in the order of their merges, which mostly saves a search.
    const int32_t next = results_.empty() ? 0 : results_.back() + 1;
    const bool is_next =
        next < vocabulary.size() && vocabulary.kind(next) == TokenKind::kOrdinary && vocabulary.piece(next) == bytes;
    const int32_t result = is_next ? next : find(bytes);
    // Added tokens are cut out beforehand or not at all: merging must not build one from quoted text.
    if (left == kNoToken || right == kNoToken || result == kNoToken) continue;
    pairs.push_back({left, right, static_cast<uint32_t>(results_.size())});
    results_.push_back(result);
  }
  index_pairs(pairs);
}

void Merges::index_pairs(const std::vector<Slot>& pairs) {
  slots_.resize(std::bit_ceil(2 * pairs.size() + 1));
  filter_.resize(slots_.size());
  for (const Slot& pair : pairs) {
    const uint64_t hash = hash_pair(pair.left, pair.right);
    filter_[hash & (filter_.size() - 1)] |= filter_bit(hash);
    slots_[find_slot(pair.left, pair.right, hash)] = pair;
  }
}

uint32_t Merges::rank(int32_t left, int32_t right) const {
  const uint64_t hash = hash_pair(left, right);
  if ((filter_[hash & (filter_.size() - 1)] & filter_bit(hash)) == 0) return kNoRank;
  return slots_[find_slot(left, right, hash)].rank;
}

size_t Merges::find_slot(int32_t left, int32_t right, uint64_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.rank == kNoRank || (slot.left == left && slot.right == right)) return index;
  }
}

void Merges::Merger::encode(std::string_view word, std::vector<int32_t>& tokens) {
  symbols_.clear();
  int32_t count = 0;
  for (const char byte : word) {
    if (!merges_->has_byte(byte)) continue;
    symbols_.push_back({merges_->byte_tokens_[static_cast<uint8_t>(byte)], count - 1, count + 1});
    ++count;
  }
  if (count == 0) return;
  const size_t leaves = symbols_.size();
  keys_.resize(2 * leaves);
  for (int32_t position = 0; position < count; ++position) keys_[leaves + position] = pair_key(position);
  for (size_t node = leaves - 1; node > 0; --node) keys_[node] = std::min(keys_[2 * node], keys_[2 * node + 1]);

  while (keys_[1] != kNoPair) {
    const auto position = static_cast<int32_t>(keys_[1] & UINT32_MAX);
    Symbol& left = symbols_[position];
    left.token = merges_->results_[keys_[1] >> 32];
    set_key(left.next, kNoPair);
    left.next = symbols_[left.next].next;
    if (left.next < count) symbols_[left.next].previous = position;
    if (left.previous >= 0) set_key(left.previous, pair_key(left.previous));
    set_key(position, pair_key(position));
  }
  for (int32_t position = 0; position < count; position = symbols_[position].next) {
    tokens.push_back(symbols_[position].token);
  }
}

uint64_t Merges::Merger::pair_key(int32_t position) const {
  const Symbol& left = symbols_[position];
  if (left.next == std::ssize(symbols_)) return kNoPair;
  const uint64_t rank = merges_->rank(left.token, symbols_[left.next].token);
  return rank == kNoRank ? kNoPair : rank << 32 | position;
}

void Merges::Merger::set_key(int32_t position, uint64_t key) {
  for (size_t node = symbols_.size() + position; keys_[node] != key; node /= 2) {
    keys_[node] = key;
    if (node == 1) break;
    key = std::min(key, keys_[node ^ 1]);
  }
}

}  // namespace basalt
