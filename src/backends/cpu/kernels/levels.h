#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "formats/coding.h"

namespace basalt::cpu {

// A codebook as a table of at most 16 integers, which one byte shuffle looks up, and for a grid as patterns of their
// indices. Byte i of a code's pattern has the index for weight i in its low nibble, and for weight i + 4 in its high
// one. Adding kNegated to an index of a signed grid negates the integer.
struct Levels {
  static constexpr int kNegated = 8;

  Levels(const Coding& coding, std::span<const int8_t> codebook);

  alignas(64) std::array<uint32_t, 4096> patterns;
  std::array<int8_t, 16> integers = {};
};

template <class Format>
const Levels& levels_of() {
  static const Levels kLevels(Format::kCoding, Format::kCodebook);
  return kLevels;
}

}  // namespace basalt::cpu
