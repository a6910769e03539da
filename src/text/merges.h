#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/vocabulary.h"

namespace basalt {

// The rules of byte-pair encoding: which adjacent tokens join, and in what order.
class Merges {
 public:
  Merges(const gguf::Metadata& metadata, const Vocabulary& vocabulary);

  // Small vocabularies lack some bytes.
  [[nodiscard]] bool has_byte(char byte) const { return byte_tokens_[static_cast<uint8_t>(byte)] != kNoToken; }

  // One thread's working memory.
  class Merger {
   public:
    explicit Merger(const Merges& merges) : merges_(&merges) {}

    // Appends the tokens of a word, in O(n log n): starting from its bytes, the pair of lowest rank joins, leftmost
    // first, until none can. A byte that the vocabulary lacks is skipped, as `tokenizers` does.
    void encode(std::string_view word, std::vector<int32_t>& tokens);

   private:
    struct Symbol {
      int32_t token;
      int32_t previous;
      int32_t next;
    };

    [[nodiscard]] uint64_t pair_key(int32_t position) const;
    void set_key(int32_t position, uint64_t key);

    const Merges* merges_;
    std::vector<Symbol> symbols_;  // A linked list, indexed by the position of each symbol's first byte.
    // A tournament tree. Leaf n + i holds the rank and position of the pair at i, and node 1 the least of all.
    std::vector<uint64_t> keys_;
  };

 private:
  static constexpr uint32_t kNoRank = UINT32_MAX;

  struct Slot {
    int32_t left = kNoToken;
    int32_t right = kNoToken;
    uint32_t rank = kNoRank;
  };

  void index_pairs(const std::vector<Slot>& pairs);
  [[nodiscard]] uint32_t rank(int32_t left, int32_t right) const;
  // The slot that holds this pair, or else the empty one where it belongs.
  [[nodiscard]] size_t find_slot(int32_t left, int32_t right, uint64_t hash) const;

  std::array<int32_t, 256> byte_tokens_{};
  std::vector<Slot> slots_;       // Open addressing, at most half full.
  std::vector<uint8_t> filter_;   // A bit for each pair. It fits the cache, and rules out most pairs that never join.
  std::vector<int32_t> results_;  // By rank.
};

}  // namespace basalt
