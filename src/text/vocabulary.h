#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace basalt {

namespace gguf {
class Metadata;
}

inline constexpr int32_t kNoToken = -1;

enum class TokenKind : uint8_t {
  kOrdinary,  // Reached by merging bytes.
  kWord,      // Added to the vocabulary as plain text, and cut out wherever it occurs.
  kMarker,    // Added, and in brackets, such as <think>: special, but part of a reply's text.
  kControl,   // Special and never shown, such as <|im_end|>.
  kUnused,    // Padding.
};

// GGUF spells each byte of an ordinary token as a printable character, as GPT-2 did. Appends the bytes that a spelling
// stands for; characters outside that alphabet stand for themselves.
void append_spelled_bytes(std::string& bytes, std::string_view spelling);

// The tokens' bytes and kinds, searchable by their bytes.
class Vocabulary {
 public:
  explicit Vocabulary(const gguf::Metadata& metadata);

  [[nodiscard]] int32_t size() const { return static_cast<int32_t>(kinds_.size()); }
  [[nodiscard]] TokenKind kind(int32_t token) const { return kinds_[token]; }
  [[nodiscard]] std::string_view piece(int32_t token) const {
    return {bytes_.data() + offsets_[token], offsets_[token + 1] - offsets_[token]};
  }

  // The ordinary token with these bytes, or kNoToken.
  [[nodiscard]] int32_t find_ordinary(std::string_view bytes) const;

  // The added tokens are the words, markers and controls.
  [[nodiscard]] bool starts_added_token(char byte) const { return added_first_bytes_[static_cast<uint8_t>(byte)]; }
  // The longest added token that the text starts with, or kNoToken.
  [[nodiscard]] int32_t longest_added_prefix(std::string_view text) const;
  [[nodiscard]] int32_t find_added(std::string_view spelling) const;

 private:
  struct Slot {
    uint32_t tag = 0;  // Bits of the hash that the position does not use.
    int32_t token = kNoToken;
  };

  void index_ordinary_tokens();
  void index_added_tokens();
  // The slot that holds these bytes, or else the empty one where they belong.
  [[nodiscard]] size_t find_slot(std::string_view bytes, uint64_t hash) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_;
  std::vector<TokenKind> kinds_;
  std::vector<Slot> slots_;     // Open addressing, at most half full.
  std::vector<int32_t> added_;  // Sorted by spelling.
  std::bitset<256> added_first_bytes_;
};

}  // namespace basalt
