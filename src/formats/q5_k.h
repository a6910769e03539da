#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// Q4_K with a fifth bit for every code.
struct Q5_K {
  static constexpr Type kType = Type::kQ5_K;
  static constexpr std::string_view kName = "Q5_K";
  static constexpr Coding kCoding = {.block_size = 256, .code_bits = 5, .scales = Scales::kBytes, .has_min = true};

  Half d;
  Half dmin;
  Bytes<12> scales_and_mins;
  Bytes<32> high_bits;
  Bytes<128> low_bits;

  BASALT_PORTABLE Unit unit(int index) const {
    Unit result;
    result.d = d;
    result.dmin = -dmin;
    read_scale_and_min(scales_and_mins, index, result);
    add_dealt_bits<4>(low_bits.data(), index, result);
    add_dealt_bits<1, 4>(high_bits.data(), index, result);
    return result;
  }
};

}  // namespace basalt::formats
