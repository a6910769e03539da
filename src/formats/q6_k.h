#pragma once

#include "formats/fields.h"

namespace basalt::formats {

// 256 six-bit codes around 32, with a signed byte as the scale of every 16.
struct Q6_K {
  static constexpr Type kType = Type::kQ6_K;
  static constexpr std::string_view kName = "Q6_K";
  static constexpr Coding kCoding = {
      .block_size = 256, .code_bits = 6, .bias = 32, .scales = Scales::kBytes, .scale_span = 16};

  Bytes<128> low_bits;  // Dealt in the order 0, 2, 1, 3 within each four units.
  Bytes<64> high_bits;
  std::array<std::array<int8_t, 2>, 8> scales;
  Half d;

  BASALT_PORTABLE Unit unit(int index) const {
    Unit result;
    result.d = d;
    result.scale = scales[index];
    add_dealt_bits<4>(low_bits.data(), (index & 4) | (index & 1) << 1 | (index & 2) >> 1, result);
    add_dealt_bits<2, 4>(high_bits.data(), index, result);
    return result;
  }
};

}  // namespace basalt::formats
