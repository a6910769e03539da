#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// The patterns of IQ1_S with a nudge for each group of 8, and a 3-bit scale for every 16.
struct IQ1_M {
  static constexpr Type kType = Type::kIQ1_M;
  static constexpr std::string_view kName = "IQ1_M";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kNudgedGrid,
                                     .code_bits = 12,
                                     .code_width = 8,
                                     .scales = Scales::kOddNibbles,
                                     .scale_span = 16,
                                     .exponent = 3,
                                     .largest = 9};
  static constexpr const auto& kCodebook = kIq1Grid;

  std::array<Bytes<4>, 8> low_bits;
  std::array<Bytes<2>, 8> high_bits;  // A nibble for each code, the nudge on top.
  std::array<uint16_t, 4> scales;     // Four scales each, under a nibble of `d`.

  BASALT_PORTABLE GridUnit<8> unit(int index) const {
    const int pair = scales[index / 2] >> index % 2 * 6;
    GridUnit<8> result;
    for (int i = 0; i < 4; ++i) result.d.bits |= scales[i] >> 12 << 4 * i;
    result.set_scales(2 * (pair & 7) + 1, 2 * (pair >> 3 & 7) + 1);
    for (int i = 0; i < 4; ++i) result.codes[i] = low_bits[index][i] | field<4>(high_bits[index].data(), i) << 8;
    return result;
  }

  void set_d(Half d) {
    for (int i = 0; i < 4; ++i) scales[i] = (scales[i] & 0xFFF) | (d.bits >> 4 * i & 15) << 12;
  }
};

}  // namespace basalt::formats
