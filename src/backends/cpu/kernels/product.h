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

using QuadValues = std::array<int8_t, kQuadSize>;

// A segment of one token's quantized activations, with the sums that undo a bias or multiply a min.
struct alignas(64) Segment {
  std::array<QuadValues, kSegmentSize / kQuadSize> quads;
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

// `count` tokens of Activations, from `first` on.
struct Tokens {
  int first = 0;
  int count = 0;
};

// The input of products, in the forms that their matrices need.
struct Activations {
  int num_tokens = 0;
  int width = 0;
  float* values = nullptr;      // [token][width], for float matrices.
  Segment* segments = nullptr;  // [segment][token], for quantized ones.

  // For AMX, in place of both: [unit][token and padding][value]. For float matrices as many units again follow, with
  // what the rounding left over.
  BFloat* rounded = nullptr;
  int num_rounded_units = 0;

  int num_segments() const { return ceil_div(width, kSegmentSize); }
  ptrdiff_t rounded_stride() const { return ptrdiff_t{kUnitSize} * (num_tokens + kTileRows); }
  BFloat* rounded_unit(int unit, ptrdiff_t token) const {
    return rounded + unit * rounded_stride() + token * kUnitSize;
  }

  // Sets `count` values of a token from `column` on. Both are multiples of the unit.
  void set(int token, int column, const float* from, int count) const;

  // Sets every token to the one of `from` that `tokens` names.
  void gather(const Activations& from, const int32_t* tokens) const;
};

// out[i][row] = that row of the tiles times token i of `tokens`, for whole tiles.
struct Product {
  Type type = Type::kF32;
  bool widened = false;
  const std::byte* tiles = nullptr;
  ptrdiff_t tile_bytes = 0;
  int num_tiles = 0;
  Activations input;
  Tokens tokens;
  float* out = nullptr;
  ptrdiff_t out_stride = 0;
};

// The bits are those of ops/arithmetic.h.
void multiply_quantized(const Product& product);

// The bits do not depend on the other tokens.
void multiply_floats(const Product& product);

// Any format, on AMX, which takes tiles by panels. Quantized weights and their activations are rounded to bfloat16. For
// float weights each is the sum of two such numbers. The scratch memory has `panel_bytes`.
inline constexpr int kPanelTiles = 2;
constexpr size_t panel_bytes(size_t width) { return 2 * width * kPanelTiles * kTileRows * sizeof(BFloat); }
void multiply_rounded(const Product& product, std::byte* scratch);

}  // namespace basalt::cpu
