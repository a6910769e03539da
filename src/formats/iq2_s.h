#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// Groups of 8 weights: one of 1,024 magnitude patterns and eight sign bits. Every 16 share a 4-bit scale.
struct IQ2_S {
  static constexpr Type kType = Type::kIQ2_S;
  static constexpr std::string_view kName = "IQ2_S";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kSignedGrid,
                                     .code_bits = 10,
                                     .code_width = 8,
                                     .scales = Scales::kOddNibbles,
                                     .scale_span = 16,
                                     .exponent = 3,
                                     .largest = 43};
  static constexpr const auto& kCodebook = kIq2SGrid;

  Half d;
  std::array<Bytes<4>, 8> low_bits;
  std::array<Bytes<4>, 8> signs;
  Bytes<8> high_bits;
  Bytes<8> scales;

  BASALT_PORTABLE GridUnit<8> unit(int index) const {
    GridUnit<8> result;
    result.d = d;
    result.set_scales(2 * (scales[index] & 15) + 1, 2 * (scales[index] >> 4) + 1);
    result.signs = word_at(signs[index].data());
    for (int i = 0; i < 4; ++i) result.codes[i] = low_bits[index][i] | field<2>(&high_bits[index], i) << 8;
    return result;
  }
};

}  // namespace basalt::formats
