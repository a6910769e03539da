#pragma once

// How a quantized format describes itself.
//
// A format is a struct with the layout of one block of the file. Its `kCoding` says which fields a block has, and its
// `unit(i)` extracts the fields of 32 consecutive weights. Every format then decodes by one formula,
//
//     weight = (d * 2^-exponent) * scale * integer  +  dmin * min
//
// where `integer` fits int8 and comes from a code by the format's `Codes`. Back ends repack those fields as they like,
// so they are written once over `Coding` and never name a format.

#include <array>
#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "basalt/type.h"
#include "base/portable.h"
#include "formats/half.h"

namespace basalt {

inline constexpr int kUnitSize = 32;

enum class Codes : uint8_t {
  kLinear,      // integer = code - bias
  kLevels,      // integer = kCodebook[code], one of 16
  kSignedGrid,  // A code picks `code_width` magnitudes from kCodebook; bit i of `signs` negates weight i.
  kNudgedGrid,  // A code picks 8 values from kCodebook; its top bit lowers them all by 1, or else raises them by 1.
};

enum class Scales : uint8_t {
  kNone,        // Always 1.
  kBytes,       // Any int8.
  kNibbles,     // 0 to 15, and so are the mins.
  kOddNibbles,  // 1, 3, ... 31.
};

struct Coding {
  int block_size = 0;  // Weights that share `d` and `dmin`: 32, 64 or 256.
  Codes codes = Codes::kLinear;
  int code_bits = 0;
  int code_width = 1;  // Weights that one code stands for.
  int bias = 0;
  Scales scales = Scales::kNone;
  int scale_span = kUnitSize;  // Weights that share `scale` and `min`: 16 or 32.
  bool has_min = false;        // Without scales, `min` is always 1.
  int exponent = 0;
  int largest = 0;          // With a codebook, the largest magnitude of an integer.
  bool even_signs = false;  // Of every 8 weights of a signed grid, an even number are negative.
  bool one_nudge = false;   // The codes of a unit of a nudged grid all have the same top bit.

  constexpr int units_per_block() const { return block_size / kUnitSize; }
  constexpr int codes_per_unit() const { return kUnitSize / code_width; }
  constexpr float d_factor() const { return 1.0F / static_cast<float>(1 << exponent); }
};

// The fields of 32 weights. `scale` and `min` have an entry for each half, equal if the span is 32.
template <class Code, int kCodes>
struct UnitOf {
  Half d;
  Half dmin;
  std::array<int8_t, 2> scale = {1, 1};
  std::array<int8_t, 2> min = {1, 1};
  uint32_t signs = 0;
  std::array<Code, kCodes> codes = {};

  BASALT_PORTABLE constexpr void set_scales(int low, int high) {
    scale = {static_cast<int8_t>(low), static_cast<int8_t>(high)};
  }
  BASALT_PORTABLE constexpr void set_mins(int low, int high) {
    min = {static_cast<int8_t>(low), static_cast<int8_t>(high)};
  }
};

using Unit = UnitOf<uint8_t, kUnitSize>;
template <int kCodeWidth>
using GridUnit = UnitOf<uint16_t, kUnitSize / kCodeWidth>;

template <class Format>
concept Quantized = requires { Format::kCoding; };

// The 32 integers of a unit.
template <Quantized Format, class FormatUnit>
std::array<int8_t, kUnitSize> integers(const FormatUnit& unit) {
  constexpr Coding kCoding = Format::kCoding;
  std::array<int8_t, kUnitSize> result{};
  for (int i = 0; i < kUnitSize; ++i) {
    const int code = unit.codes[i / kCoding.code_width];
    const int within = i % kCoding.code_width;
    if constexpr (kCoding.codes == Codes::kLinear) {
      result[i] = static_cast<int8_t>(code - kCoding.bias);
    } else if constexpr (kCoding.codes == Codes::kNudgedGrid) {
      constexpr int kEntries = 1 << (kCoding.code_bits - 1);
      result[i] = static_cast<int8_t>(Format::kCodebook[code % kEntries * 8 + within] + (code < kEntries ? 1 : -1));
    } else {
      const int8_t value = Format::kCodebook[code * kCoding.code_width + within];
      result[i] = static_cast<int8_t>((unit.signs >> i & 1) != 0 ? -value : value);
    }
  }
  return result;
}

}  // namespace basalt
