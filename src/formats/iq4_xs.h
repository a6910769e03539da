#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// 256 codes for the levels of IQ4_NL, with a 6-bit scale around 32 for every 32.
struct IQ4_XS {
  static constexpr Type kType = Type::kIQ4_XS;
  static constexpr std::string_view kName = "IQ4_XS";
  static constexpr Coding kCoding = {
      .block_size = 256, .codes = Codes::kLevels, .code_bits = 4, .scales = Scales::kBytes, .largest = 127};
  static constexpr const auto& kCodebook = kIq4Levels;

  Half d;
  Bytes<2> scales_high;
  Bytes<4> scales_low;
  std::array<Bytes<16>, 8> nibbles;

  BASALT_PORTABLE Unit unit(int index) const {
    const int scale = (field<4>(scales_low.data(), index) | field<2>(scales_high.data(), index) << 4) - 32;
    Unit result;
    result.d = d;
    result.set_scales(scale, scale);
    read_nibbles(nibbles[index].data(), result);
    return result;
  }
};

}  // namespace basalt::formats
