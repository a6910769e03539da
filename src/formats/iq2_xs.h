#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// Groups of 8 weights: one of 512 magnitude patterns and seven sign bits. Every 16 share a 4-bit scale.
struct IQ2_XS {
  static constexpr Type kType = Type::kIQ2_XS;
  static constexpr std::string_view kName = "IQ2_XS";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kSignedGrid,
                                     .code_bits = 9,
                                     .code_width = 8,
                                     .scales = Scales::kOddNibbles,
                                     .scale_span = 16,
                                     .exponent = 3,
                                     .largest = 43,
                                     .even_signs = true};
  static constexpr const auto& kCodebook = kIq2XsGrid;

  Half d;
  std::array<std::array<uint16_t, 4>, 8> codes_and_signs;
  Bytes<8> scales;

  BASALT_PORTABLE GridUnit<8> unit(int index) const {
    GridUnit<8> result;
    result.d = d;
    result.set_scales(2 * (scales[index] & 15) + 1, 2 * (scales[index] >> 4) + 1);
    for (int i = 0; i < 4; ++i) {
      result.codes[i] = codes_and_signs[index][i] & 511;
      result.signs |= even_signs(codes_and_signs[index][i] >> 9) << 8 * i;
    }
    return result;
  }
};

}  // namespace basalt::formats
