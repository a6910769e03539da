#pragma once

// Bit fields that several formats lay out alike.

#include <bit>

#include "formats/coding.h"

namespace basalt::formats {

template <size_t kCount>
using Bytes = std::array<uint8_t, kCount>;

// A unit's codes, four to a little-endian word.
using CodeWords = std::array<uint32_t, kUnitSize / 4>;

// Field `index` of the `kBits`-bit fields that fill `bytes` from the lowest bit up.
template <int kBits>
BASALT_PORTABLE constexpr int field(const uint8_t* bytes, int index) {
  constexpr int kPerByte = 8 / kBits;
  return bytes[index / kPerByte] >> (index % kPerByte * kBits) & ((1 << kBits) - 1);
}

// A little-endian word at any alignment.
BASALT_PORTABLE constexpr uint32_t word_at(const uint8_t* bytes) {
  return bytes[0] | uint32_t{bytes[1]} << 8 | uint32_t{bytes[2]} << 16 | uint32_t{bytes[3]} << 24;
}

// 16 bytes whose low nibbles are the first 16 codes and whose high nibbles are the last 16.
BASALT_PORTABLE constexpr void read_nibbles(const uint8_t* bytes, Unit& unit) {
  for (int i = 0; i < 16; ++i) {
    unit.codes[i] = bytes[i] & 15;
    unit.codes[i + 16] = bytes[i] >> 4;
  }
}

// Gives code i bit i of the word at `bytes` as its fifth bit.
BASALT_PORTABLE constexpr void add_fifth_bits(const uint8_t* bytes, Unit& unit) {
  const uint32_t bits = word_at(bytes);
  auto words = std::bit_cast<CodeWords>(unit.codes);
  // The product holds copies of four bits, 7 places apart, so each byte has another of them as its fifth.
  for (int i = 0; i < kUnitSize / 4; ++i) words[i] |= (bits >> 4 * i & 15) * 0x02040810 & 0x10101010;
  unit.codes = std::bit_cast<Bytes<kUnitSize>>(words);
}

// The K formats deal units over runs of 32 bytes: byte i of a run holds `kBits` bits of code i for each of several
// units, the lowest bits for the first. Adds those of unit `index` to the codes, from bit `kShift` up.
template <int kBits, int kShift = 0>
BASALT_PORTABLE constexpr void add_dealt_bits(const uint8_t* runs, int index, Unit& unit) {
  constexpr int kPerRun = 8 / kBits;
  const int first = index / kPerRun * kUnitSize;
  const int shift = index % kPerRun * kBits;
  for (int i = 0; i < kUnitSize; ++i) unit.codes[i] |= (runs[first + i] >> shift & ((1 << kBits) - 1)) << kShift;
}

// Eight 6-bit scales and eight 6-bit mins in 12 bytes. Those of the first four units are the low bits of bytes 0 to 7;
// the others take a nibble of bytes 8 to 11 and the two bits that the first leave free.
BASALT_PORTABLE constexpr void read_scale_and_min(const Bytes<12>& bytes, int index, Unit& unit) {
  const bool first = index < 4;
  const int scale = first ? bytes[index] & 63 : (bytes[index + 4] & 15) | bytes[index - 4] >> 6 << 4;
  const int min = first ? bytes[index + 4] & 63 : bytes[index + 4] >> 4 | bytes[index] >> 6 << 4;
  unit.set_scales(scale, scale);
  unit.set_mins(min, min);
}

// Eight signs from the low seven bits: the eighth makes the count of negative weights even.
BASALT_PORTABLE constexpr uint32_t even_signs(uint32_t bits) {
  const uint32_t seven = bits & 127;
  return seven | (0x6996U >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

// A word of four 7-bit sign groups under a 4-bit scale.
template <class FormatUnit>
BASALT_PORTABLE constexpr void read_signs_and_scale(const uint8_t* bytes, FormatUnit& unit) {
  const uint32_t word = word_at(bytes);
  for (int i = 0; i < 4; ++i) unit.signs |= even_signs(word >> 7 * i) << 8 * i;
  const int scale = 2 * static_cast<int>(word >> 28) + 1;
  unit.set_scales(scale, scale);
}

}  // namespace basalt::formats
