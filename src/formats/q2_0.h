#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 64 two-bit codes, in order, for -d, 0, d and 2d.
struct Q2_0 {
  static constexpr Type kType = Type::kQ2_0;
  static constexpr std::string_view kName = "Q2_0";
  static constexpr Coding kCoding = {.block_size = 64, .code_bits = 2, .bias = 1};

  Half d;
  Bytes<16> codes;

  BASALT_PORTABLE Unit unit(int index) const {
    Unit result;
    result.d = d;
    CodeWords words = {};
    for (int i = 0; i < kUnitSize / 4; ++i) {
      const uint32_t pairs = codes[index * kUnitSize / 4 + i] * 0x1001U;
      words[i] = (pairs | pairs << 6) & 0x03030303;
    }
    result.codes = std::bit_cast<Bytes<kUnitSize>>(words);
    return result;
  }
};

}  // namespace basalt::formats
