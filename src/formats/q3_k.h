#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 256 three-bit codes around 4, with a 6-bit scale around 32 for every 16.
struct Q3_K {
  static constexpr Type kType = Type::kQ3_K;
  static constexpr std::string_view kName = "Q3_K";
  static constexpr Coding kCoding = {
      .block_size = 256, .code_bits = 3, .bias = 4, .scales = Scales::kBytes, .scale_span = 16};

  Bytes<32> high_bits;
  Bytes<64> low_bits;
  Bytes<8> scales_low;   // Byte i: the low nibbles of scales i and i + 8.
  Bytes<4> scales_high;  // Byte i: the top two bits of scales i, i + 4, i + 8 and i + 12.
  Half d;

  BASALT_PORTABLE Unit unit(int index) const {
    const auto scale = [&](int i) {
      return (field<4>(&scales_low[i % 8], i / 8) | field<2>(&scales_high[i % 4], i / 4) << 4) - 32;
    };
    Unit result;
    result.d = d;
    result.set_scales(scale(2 * index), scale(2 * index + 1));
    add_dealt_bits<2>(low_bits.data(), index, result);
    add_dealt_bits<1, 2>(high_bits.data(), index, result);
    return result;
  }
};

}  // namespace basalt::formats
