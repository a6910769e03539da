#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 32 five-bit codes around 16.
struct Q5_0 {
  static constexpr Type kType = Type::kQ5_0;
  static constexpr std::string_view kName = "Q5_0";
  static constexpr Coding kCoding = {.block_size = 32, .code_bits = 5, .bias = 16};

  Half d;
  Bytes<4> fifth_bits;
  Bytes<16> nibbles;

  BASALT_PORTABLE Unit unit(int /*index*/) const {
    Unit result;
    result.d = d;
    read_nibbles(nibbles.data(), result);
    add_fifth_bits(fifth_bits.data(), result);
    return result;
  }
};

}  // namespace basalt::formats
