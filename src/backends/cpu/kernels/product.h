#pragma once

// Tiles of weights times activations, on one thread. Like all in this folder, these functions run the version for the
// best instruction set of the machine.

#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"
#include "ops/arithmetic.h"

namespace basalt::cpu {

inline constexpr int kUnitsPerSegment = kSegmentSize / kUnitSize;

// A segment of one token's quantized activations, with the sums that undo a bias or multiply a min.
struct alignas(64) Segment {
  std::array<int8_t, kSegmentSize> values;
  std::array<float, kUnitsPerSegment> scales;
  // Of each unit, then of each half.
  std::array<float, size_t{3} * kUnitsPerSegment> sums;
  // Of each unit, half and quarter in turn: two negated 16-bit sums, over the first and the last two values of its
  // quads.
  std::array<int32_t, size_t{7} * kUnitsPerSegment> pair_sums;

  // The index of a sum, if each unit is in `num_parts` parts.
  static constexpr ptrdiff_t sum_index(int num_parts, ptrdiff_t unit, int part) {
    return (num_parts - 1) * kUnitsPerSegment + unit * num_parts + part;
  }
};

// The input of products, in the forms that their matrices need.
struct Activations {
  int num_tokens = 0;
  int width = 0;
  float* values = nullptr;      // [token][width], for float matrices.
  Segment* segments = nullptr;  // [segment][token], for quantized ones.

  // Sets `count` values of a token from `column` on. Both are multiples of the unit.
  void set(int token, int column, const float* from, int count) const;
};

// Some tokens of Activations: `count` from `first` on, or those that `list` names there.
struct Tokens {
  int first = 0;
  int count = 0;
  const int32_t* list = nullptr;

  int operator[](int index) const { return list != nullptr ? list[first + index] : first + index; }
};

// out[i][row] = that row of the tiles times tokens[i], for whole tiles. With quantized weights the bits are those of
// ops/arithmetic.h; with floats, they do not depend on the other tokens.
struct Product {
  Type type = Type::kF32;
  bool widened = false;
  const std::byte* tiles = nullptr;
  int num_tiles = 0;
  Activations input;
  Tokens tokens;
  float* out = nullptr;
  ptrdiff_t out_stride = 0;
};

void multiply_quantized(const Product& product);
void multiply_floats(const Product& product);

}  // namespace basalt::cpu
