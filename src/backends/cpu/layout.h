#pragma once

// The packed layout of weights, the same for every instruction set.
//
// A matrix is a run of tiles of 16 rows, the last padded with zeros. A row is a 32-bit lane, so a product needs no
// sums across lanes, and reads its tile once from start to end. A tile of floats is [column][row]. A quantized tile is
// a run of blocks, each with the fields of its 16 rows side by side, most of them in lines: 64 bytes, four for each
// row. A quad is four consecutive weights of a row, which is what the byte dot products of all processors take.

#include <array>
#include <cstddef>

#include "formats/coding.h"
#include "formats/tensor.h"

namespace basalt::cpu {

inline constexpr int kTileRows = 16;
inline constexpr int kQuadSize = 4;
inline constexpr int kQuadsPerUnit = kUnitSize / kQuadSize;
inline constexpr int kLineBytes = kTileRows * kQuadSize;

// Some bits of a field: they lie in `line` from bit `from` of a byte, and belong in the field from bit `to`.
struct Piece {
  int line = 0;
  int from = 0;
  int to = 0;
  int size = 0;
};

// Eight fields of `bits` bits fill a byte in each of `bits` lines. As many as possible are whole, because those are
// the cheapest to extract; the others share the bits left over. Pieces that a field does not need are empty.
constexpr std::array<Piece, 3> pieces_of(int bits, int field) {
  const int per_line = 8 / bits;
  const int num_whole = per_line * bits;
  if (field < num_whole) return {Piece{field / per_line, field % per_line * bits, 0, bits}};

  std::array<Piece, 3> pieces;
  const int spare = 8 % bits;
  for (int i = 0, to = 0; to < bits; to += pieces[i++].size) {
    const int at = (field - num_whole) * bits + to;
    const int room = spare - at % spare;
    pieces[i] = {at / spare, 8 - room, to, room < bits - to ? room : bits - to};
  }
  return pieces;
}

template <int kBits>
inline constexpr auto kPieces = [] {
  std::array<std::array<Piece, 3>, 8> all;
  for (int field = 0; field < 8; ++field) all[field] = pieces_of(kBits, field);
  return all;
}();

// Where the fields of a block lie, in bytes from its start.
//
//     d, dmin       [row] halves
//     scales, mins  [index][row] bytes, or [index / 2][row] pairs of nibbles
//     codes         [unit] lines that hold its eight quads as pieces; codes of 8 bits are stored as their integers
//
// A grid's codes are [code][row] bytes instead. Their further bits are the pieces of `high_codes`: a field for each
// line of `codes`. `signs` has a line for each unit; or where a unit has one nudge, [row] bytes with a bit for each.
struct BlockLayout {
  // The 2-bit formats that imply every eighth sign cannot afford to store it. A scale takes its place in the line.
  bool scale_in_signs;
  int scales_per_unit;  // In `scales`.
  int high_bits;

  int dmin;
  int scales;
  int mins;
  int high_codes;
  int signs;
  int codes;
  int size;

  static constexpr BlockLayout of(const Coding& coding) {
    const bool grid = coding.code_width > 1;
    const int units = coding.units_per_block();
    const int num_codes = units * coding.codes_per_unit();

    BlockLayout layout{};
    layout.scale_in_signs = coding.even_signs && coding.code_width == 8;
    layout.scales_per_unit = coding.scales == Scales::kNone ? 0 : kUnitSize / coding.scale_span;
    layout.scales_per_unit -= layout.scale_in_signs ? 1 : 0;
    layout.high_bits = grid ? coding.code_bits - 8 - (coding.one_nudge ? 1 : 0) : 0;
    const int scale_bytes = units * layout.scales_per_unit * kTileRows / (coding.scales == Scales::kBytes ? 1 : 2);

    constexpr int kHalves = kTileRows * sizeof(Half);
    layout.dmin = kHalves;
    layout.scales = layout.dmin + (coding.has_min ? kHalves : 0);
    layout.mins = layout.scales + scale_bytes;
    layout.high_codes = layout.mins + (coding.has_min ? scale_bytes : 0);
    layout.signs = layout.high_codes + num_codes * layout.high_bits * kTileRows / 8;
    layout.codes = layout.signs + (coding.codes == Codes::kSignedGrid ? units * kLineBytes
                                   : coding.one_nudge                 ? kTileRows
                                                                      : 0);
    layout.size = layout.codes + num_codes * (grid ? 8 : coding.code_bits) * kTileRows / 8;
    return layout;
  }
};

// The bit of a row's word of signs that negates weight `index` of the unit. A byte serves the same place of all quads:
// its low nibble the even ones, its high nibble the odd ones. So the eighth signs are the word's top nibble.
constexpr int sign_bit(int index) { return index % 4 * 8 + index / 4 % 2 * 4 + index / 8; }

// With `widen`, here and below, a grid is packed as its `widened` coding.
size_t tile_bytes(const TensorView& tensor, bool widen);

inline int tiles_per_matrix(const TensorView& tensor) { return static_cast<int>(ceil_div(tensor.rows, kTileRows)); }

// Packs the tiles [begin, end), numbered through all the matrices, into `tiles`.
void pack_tiles(const TensorView& tensor, bool widen, int begin, int end, std::byte* tiles);

}  // namespace basalt::cpu
