#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// 32 four-bit codes for 16 unevenly spaced levels.
struct IQ4_NL {
  static constexpr Type kType = Type::kIQ4_NL;
  static constexpr std::string_view kName = "IQ4_NL";
  static constexpr Coding kCoding = {.block_size = 32, .codes = Codes::kLevels, .code_bits = 4, .largest = 127};
  static constexpr const auto& kCodebook = kIq4Levels;

  Half d;
  Bytes<16> nibbles;

  BASALT_PORTABLE Unit unit(int /*index*/) const {
    Unit result;
    result.d = d;
    read_nibbles(nibbles.data(), result);
    return result;
  }
};

}  // namespace basalt::formats
