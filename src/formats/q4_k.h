#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 256 four-bit codes, with a 6-bit scale and a 6-bit min to subtract for every 32.
struct Q4_K {
  static constexpr Type kType = Type::kQ4_K;
  static constexpr std::string_view kName = "Q4_K";
  static constexpr Coding kCoding = {.block_size = 256, .code_bits = 4, .scales = Scales::kBytes, .has_min = true};

  Half d;
  Half dmin;
  Bytes<12> scales_and_mins;
  Bytes<128> codes;

  BASALT_PORTABLE Unit unit(int index) const {
    Unit result;
    result.d = d;
    result.dmin = -dmin;
    read_scale_and_min(scales_and_mins, index, result);
    add_dealt_bits<4>(codes.data(), index, result);
    return result;
  }
};

}  // namespace basalt::formats
