#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// Groups of 4 weights, each one of 256 magnitude patterns. Every 8 share seven sign bits, every 32 a 4-bit scale.
struct IQ3_XXS {
  static constexpr Type kType = Type::kIQ3_XXS;
  static constexpr std::string_view kName = "IQ3_XXS";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kSignedGrid,
                                     .code_bits = 8,
                                     .code_width = 4,
                                     .scales = Scales::kOddNibbles,
                                     .exponent = 2,
                                     .largest = 62,
                                     .even_signs = true};
  static constexpr const auto& kCodebook = kIq3XxsGrid;

  Half d;
  std::array<Bytes<8>, 8> codes;
  std::array<Bytes<4>, 8> signs_and_scale;

  BASALT_PORTABLE GridUnit<4> unit(int index) const {
    GridUnit<4> result;
    result.d = d;
    for (int i = 0; i < 8; ++i) result.codes[i] = codes[index][i];
    read_signs_and_scale(signs_and_scale[index].data(), result);
    return result;
  }
};

}  // namespace basalt::formats
