#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace basalt::formats {

// Groups of 4 weights: one of 512 magnitude patterns and four sign bits. Every 32 share a 4-bit scale.
struct IQ3_S {
  static constexpr Type kType = Type::kIQ3_S;
  static constexpr std::string_view kName = "IQ3_S";
  static constexpr Coding kCoding = {.block_size = 256,
                                     .codes = Codes::kSignedGrid,
                                     .code_bits = 9,
                                     .code_width = 4,
                                     .scales = Scales::kOddNibbles,
                                     .largest = 15};
  static constexpr const auto& kCodebook = kIq3SGrid;

  Half d;
  std::array<Bytes<8>, 8> low_bits;
  Bytes<8> high_bits;
  std::array<Bytes<4>, 8> signs;
  Bytes<4> scales;

  BASALT_PORTABLE GridUnit<4> unit(int index) const {
    const int scale = 2 * field<4>(scales.data(), index) + 1;
    GridUnit<4> result;
    result.d = d;
    result.set_scales(scale, scale);
    result.signs = word_at(signs[index].data());
    for (int i = 0; i < 8; ++i) result.codes[i] = low_bits[index][i] | field<1>(&high_bits[index], i) << 8;
    return result;
  }
};

}  // namespace basalt::formats
