#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace basalt {

inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

// A code point, or the bytes that Unicode would replace by one U+FFFD.
struct Character {
  static constexpr int32_t kInvalid = -1;
  static constexpr int32_t kCutShort = -2;  // Valid so far, but the text ends.

  int32_t code;
  size_t size;

  [[nodiscard]] bool is_valid() const { return code >= 0; }
};

// The character that starts at `offset`, which must be inside the text.
inline Character read_character(std::string_view text, size_t offset) {
  const auto lead = static_cast<uint8_t>(text[offset]);
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Character::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The range of the second byte rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  int32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (offset + i == text.size()) return {Character::kCutShort, i};
    const auto byte = static_cast<uint8_t>(text[offset + i]);
    if (byte < low || byte > high) return {Character::kInvalid, i};
    code = code << 6 | (byte & 0x3F);
  }
  return {code, size};
}

// The size of the longest prefix that is valid UTF-8.
size_t valid_prefix_size(std::string_view text);

// The text of a saved file: without its byte order mark, and with LF for each CRLF.
std::string to_plain_text(std::string saved);

std::string to_utf8(int32_t code);

// Normalization Form C of valid UTF-8, as the `tokenizers` library computes it, in O(n log n) at worst.
std::string to_nfc(std::string_view text);

}  // namespace basalt
