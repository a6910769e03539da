#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 256 two-bit codes, with a 4-bit scale and a 4-bit min to subtract for every 16.
struct Q2_K {
  static constexpr Type kType = Type::kQ2_K;
  static constexpr std::string_view kName = "Q2_K";
  static constexpr Coding kCoding = {
      .block_size = 256, .code_bits = 2, .scales = Scales::kNibbles, .scale_span = 16, .has_min = true};

  Bytes<16> scales_and_mins;
  Bytes<64> codes;
  Half d;
  Half dmin;

  BASALT_PORTABLE Unit unit(int index) const {
    const auto nibble = [&](int i) { return field<4>(scales_and_mins.data(), 4 * index + i); };
    Unit result;
    result.d = d;
    result.dmin = -dmin;
    result.set_scales(nibble(0), nibble(2));
    result.set_mins(nibble(1), nibble(3));
    add_dealt_bits<2>(codes.data(), index, result);
    return result;
  }
};

}  // namespace basalt::formats
