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
    for (int i = 0; i < kUnitSize; ++i) result.codes[i] = field<2>(codes.data(), index * kUnitSize + i);
    return result;
  }
};

}  // namespace basalt::formats
