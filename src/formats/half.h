#pragma once

#include <bit>
#include <cstdint>

#include "base/portable.h"

namespace basalt {

// An IEEE binary16 number, as stored.
struct Half {
  uint16_t bits = 0;

  // Rounds to nearest, ties to even.
  BASALT_PORTABLE static constexpr Half from(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t sign = word >> 16 & 0x8000;
    const uint32_t magnitude = word & 0x7FFFFFFF;
    uint32_t rest = 0;
    if (magnitude >= 0x47800000) {
      rest = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x38800000) {  // Subnormal: adding 0.5 leaves the rounded multiple of 2^-24 in the low bits.
      rest = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    } else {
      rest = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    }
    return {static_cast<uint16_t>(sign | rest)};
  }

  BASALT_PORTABLE constexpr float value() const {
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t rest = bits & 0x7FFFU;
    uint32_t magnitude = (rest << 13) + (rest >= 0x7C00 ? 0x70000000 : 0x38000000);
    if (rest < 0x400) magnitude = std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
    return std::bit_cast<float>(sign | magnitude);
  }

  BASALT_PORTABLE constexpr Half operator-() const { return {static_cast<uint16_t>(bits ^ 0x8000)}; }
};

// A bfloat16 number, as stored: the upper half of a float.
struct BFloat {
  uint16_t bits = 0;

  // Rounds to nearest, ties to even.
  BASALT_PORTABLE static constexpr BFloat from(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    if ((word & 0x7FFFFFFF) > 0x7F800000) return {static_cast<uint16_t>(word >> 16 | 0x40)};
    return {static_cast<uint16_t>((word + 0x7FFF + (word >> 16 & 1)) >> 16)};
  }

  BASALT_PORTABLE constexpr float value() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace basalt
