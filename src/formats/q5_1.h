#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 32 five-bit codes above a minimum.
struct Q5_1 {
  static constexpr Type kType = Type::kQ5_1;
  static constexpr std::string_view kName = "Q5_1";
  static constexpr Coding kCoding = {.block_size = 32, .code_bits = 5, .has_min = true};

  Half d;
  Half dmin;
  Bytes<4> fifth_bits;
  Bytes<16> nibbles;

  BASALT_PORTABLE Unit unit(int /*index*/) const {
    Unit result;
    result.d = d;
    result.dmin = dmin;
    read_nibbles(nibbles.data(), result);
    add_fifth_bits(fifth_bits.data(), result);
    return result;
  }
};

}  // namespace basalt::formats
