#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// Groups of 8 weights: one of 256 magnitude patterns and seven sign bits. Every 32 share a 4-bit scale.
struct IQ2_XXS {
  static constexpr Type kType = Type::kIQ2_XXS;
  static constexpr std::string_view kName = "IQ2_XXS";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kSignedGrid,
                                     .code_bits = 8,
                                     .code_width = 8,
                                     .scales = Scales::kOddNibbles,
                                     .exponent = 3,
                                     .largest = 43,
                                     .even_signs = true};
  static constexpr const auto& kCodebook = kIq2XxsGrid;

  struct Fields {
    Bytes<4> codes;
    Bytes<4> signs_and_scale;
  };
  Half d;
  std::array<Fields, 8> units;

  BASALT_PORTABLE GridUnit<8> unit(int index) const {
    GridUnit<8> result;
    result.d = d;
    for (int i = 0; i < 4; ++i) result.codes[i] = units[index].codes[i];
    read_signs_and_scale(units[index].signs_and_scale.data(), result);
    return result;
  }
};

}  // namespace basalt::formats
