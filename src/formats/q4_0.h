#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 32 four-bit codes around 8.
struct Q4_0 {
  static constexpr Type kType = Type::kQ4_0;
  static constexpr std::string_view kName = "Q4_0";
  static constexpr Coding kCoding = {.block_size = 32, .code_bits = 4, .bias = 8};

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
