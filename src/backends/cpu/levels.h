#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "formats/coding.h"

namespace basalt::cpu {

// A codebook as a table of at most 16 integers, which one byte shuffle looks up, and for a grid as patterns of their
// indices. Byte i of a code's pattern has the index for weight i in its low nibble, and for weight i + 4 in its high
// one. For a signed grid, setting the top bit of an index negates the integer; for a nudged one, it lowers the nudge.
struct Levels {
  Levels(const Coding& coding, std::span<const int8_t> codebook);

  // Grids of 4 weights have up to eight magnitudes, and grids of 8 weights three values.
  static constexpr int index_bits(const Coding& coding) { return coding.code_width == 8 ? 3 : 4; }

  alignas(64) std::array<uint32_t, 4096> patterns = {};
  // For a signed grid, the two bytes of each pattern with its upper half folded into the gaps of its lower.
  static constexpr int fold_shift(const Coding& coding) { return 16 / coding.code_width; }
  alignas(64) std::array<std::array<uint8_t, 1024>, 2> folded = {};
  std::array<int8_t, 16> integers = {};
};

// Null without a codebook.
template <class Format>
const Levels* levels_of() {
  if constexpr (requires { Format::kCodebook; }) {
    static const Levels kLevels(Format::kCoding, Format::kCodebook);
    return &kLevels;
  }
  return nullptr;
}

// A grid with the index of every weight in the place of its codes and signs. It is larger, and needs no gathers.
constexpr Coding widened(Coding coding) {
  if (coding.code_width == 1) return coding;
  coding.code_bits = Levels::index_bits(coding);
  coding.codes = Codes::kLevels;
  coding.code_width = 1;
  coding.even_signs = coding.one_nudge = false;
  return coding;
}

}  // namespace basalt::cpu
