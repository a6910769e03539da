#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 32 four-bit codes above a minimum.
struct Q4_1 {
  static constexpr Type kType = Type::kQ4_1;
  static constexpr std::string_view kName = "Q4_1";
  static constexpr Coding kCoding = {.block_size = 32, .code_bits = 4, .has_min = true};

  Half d;
  Half dmin;
  Bytes<16> nibbles;

  BASALT_PORTABLE Unit unit(int /*index*/) const {
    Unit result;
    result.d = d;
    result.dmin = dmin;
    read_nibbles(nibbles.data(), result);
    return result;
  }
};

}  // namespace basalt::formats
