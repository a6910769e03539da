#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// Groups of 8 weights, each one of 2,048 patterns of -1, 0 and 1. Every 32 share a 3-bit scale and a nudge of 1/8,
// up or down.
struct IQ1_S {
  static constexpr Type kType = Type::kIQ1_S;
  static constexpr std::string_view kName = "IQ1_S";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kNudgedGrid,
                                     .code_bits = 12,
                                     .code_width = 8,
                                     .scales = Scales::kOddNibbles,
                                     .exponent = 3,
                                     .largest = 9,
                                     .one_nudge = true};
  static constexpr const auto& kCodebook = kIq1Grid;

  Half d;
  std::array<Bytes<4>, 8> low_bits;
  std::array<uint16_t, 8> high_bits;  // From the lowest: three bits for each of four codes, the scale, the nudge.

  BASALT_PORTABLE GridUnit<8> unit(int index) const {
    const int high = high_bits[index];
    const int scale = 2 * (high >> 12 & 7) + 1;
    GridUnit<8> result;
    result.d = d;
    result.set_scales(scale, scale);
    for (int i = 0; i < 4; ++i) result.codes[i] = low_bits[index][i] | (high >> 3 * i & 7) << 8 | high >> 15 << 11;
    return result;
  }
};

}  // namespace basalt::formats
