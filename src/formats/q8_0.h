#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 32 signed bytes. Flipping the top bit makes each a code around 128.
struct Q8_0 {
  static constexpr Type kType = Type::kQ8_0;
  static constexpr std::string_view kName = "Q8_0";
  static constexpr Coding kCoding = {.block_size = 32, .code_bits = 8, .bias = 128};

  Half d;
  Bytes<32> values;

  BASALT_PORTABLE Unit unit(int /*index*/) const {
    Unit result;
    result.d = d;
    for (int i = 0; i < kUnitSize; ++i) result.codes[i] = values[i] ^ 0x80;
    return result;
  }
};

}  // namespace basalt::formats
