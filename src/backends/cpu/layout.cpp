#include "backends/cpu/layout.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cpu/levels.h"
#include "formats/list.h"

namespace basalt::cpu {
namespace {

template <class T>
void store(const T& value, void* to) {
  std::memcpy(to, &value, sizeof value);
}

// Stores eight fields of four bytes each in the `kBits` lines of one row.
template <int kBits>
void store_fields(const std::array<uint32_t, 8>& fields, uint8_t* lines) {
  std::array<uint32_t, kBits> words{};
#pragma GCC unroll 8
  for (int field = 0; field < 8; ++field) {
#pragma GCC unroll 3
    for (const Piece& piece : kPieces<kBits>[field]) {
      words[piece.line] |= (fields[field] >> piece.to & ((1U << piece.size) - 1) * 0x01010101U) << piece.from;
    }
  }
  for (ptrdiff_t line = 0; line < kBits; ++line) store(words[line], lines + line * kLineBytes);
}

// The word of signs for each byte of a unit's signs, as its first.
constexpr auto kSpreadSigns = [] {
  std::array<uint32_t, 256> words{};
  for (uint32_t signs = 0; signs < 256; ++signs) {
    for (int i = 0; i < 8; ++i) words[signs] |= (signs >> i & 1) << sign_bit(i);
  }
  return words;
}();

uint32_t spread_signs(uint32_t signs) {
  uint32_t word = 0;
  for (int group = 0; group < 4; ++group) word |= kSpreadSigns[signs >> 8 * group & 255] << group;
  return word;
}

// Fills the places of one row in a block of the coding kCoding, which is zero up to its codes.
template <Quantized Format, Coding kCoding>
class RowPacker {
 public:
  RowPacker(uint8_t* block, size_t row, const Levels* levels) : block_(block), row_(row), levels_(levels) {}

  void pack(const Format& source) const {
#pragma GCC unroll 8
    for (int index = 0; index < kCoding.units_per_block(); ++index) {
      const auto unit = source.unit(index);
      if (index == 0) {
        store(unit.d, block_ + row_ * sizeof(Half));
        if (kCoding.has_min) store(unit.dmin, block_ + kLayout.dmin + row_ * sizeof(Half));
      }
      for (int i = 0; i < kLayout.scales_per_unit; ++i) {
        const int half = kLayout.scale_in_signs ? 1 : i;
        put_scale(kLayout.scales, index * kLayout.scales_per_unit + i, unit.scale[half]);
        if (kCoding.has_min) put_scale(kLayout.mins, index * kLayout.scales_per_unit + i, unit.min[half]);
      }
      put_codes(index, unit);
    }
  }

 private:
  static constexpr BlockLayout kLayout = BlockLayout::of(kCoding);

  uint8_t* word(int offset, int line) const { return block_ + (offset + line * kLineBytes) + row_ * kQuadSize; }

  void put_scale(int offset, int index, int value) const {
    if (kCoding.scales == Scales::kBytes) {
      block_[offset + index * kTileRows + row_] = value;
    } else {
      const int nibble = kCoding.scales == Scales::kOddNibbles ? value / 2 : value;
      block_[offset + index / 2 * kTileRows + row_] |= nibble << index % 2 * 4;
    }
  }

  void put_codes(int index, const Unit& unit) const {
    auto quads = std::bit_cast<std::array<uint32_t, kQuadsPerUnit>>(unit.codes);
    if constexpr (kCoding.code_bits == 8) {
      static_assert(kCoding.bias == 128);
      for (uint32_t& quad : quads) quad ^= 0x80808080;
    }
    store_fields<kCoding.code_bits>(quads, word(kLayout.codes, index * kCoding.code_bits));
  }

  template <int kCodes>
  void put_codes(int index, const UnitOf<uint16_t, kCodes>& unit) const {
    if constexpr (kCoding.codes == Codes::kLevels) {
      put_indices(index, unit);
    } else {
      put_grid_codes(index, unit);
    }
  }

  template <int kCodes>
  void put_indices(int index, const UnitOf<uint16_t, kCodes>& unit) const {
    const uint32_t signs = spread_signs(unit.signs);
    std::array<uint32_t, kQuadsPerUnit> quads;
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
      const int nibble = kCodes < kQuadsPerUnit ? quad % 2 : 0;
      quads[quad] = levels_->patterns[unit.codes[quad * kCodes / kQuadsPerUnit]] >> 4 * nibble;
      quads[quad] |= (signs >> sign_bit(quad * kQuadSize) & 0x01010101) << (kCoding.code_bits - 1);
    }
    store_fields<kCoding.code_bits>(quads, word(kLayout.codes, index * kCoding.code_bits));
  }

  template <int kCodes>
  void put_grid_codes(int index, const UnitOf<uint16_t, kCodes>& unit) const {
#pragma GCC unroll 8
    for (int i = 0; i < kCodes; ++i) {
      const int code = index * kCodes + i;
      block_[kLayout.codes + code * kTileRows + row_] = static_cast<uint8_t>(unit.codes[i]);
      if constexpr (kLayout.high_bits > 0) {
        const int field = code / kQuadSize;
        uint8_t* high = block_ + kLayout.high_codes + code % kQuadSize * kTileRows + row_;
#pragma GCC unroll 3
        for (const Piece& piece : kPieces<kLayout.high_bits>[field % 8]) {
          const int bits = unit.codes[i] >> (8 + piece.to) & ((1 << piece.size) - 1);
          high[(field / 8 * kLayout.high_bits + piece.line) * kLineBytes] |= bits << piece.from;
        }
      }
    }
    if constexpr (kCoding.one_nudge) block_[kLayout.signs + row_] |= unit.codes[0] >> (kCoding.code_bits - 1) << index;
    if constexpr (kCoding.codes == Codes::kSignedGrid) {
      uint32_t signs = spread_signs(unit.signs);
      if (kLayout.scale_in_signs) signs = (signs & 0x0FFFFFFF) | static_cast<uint32_t>(unit.scale[0] / 2) << 28;
      store(signs, word(kLayout.signs, index));
    }
  }

  uint8_t* block_;
  size_t row_;
  const Levels* levels_;
};

// `source` holds `num_rows` rows of `num_blocks` blocks.
template <Quantized Format, Coding kCoding>
[[gnu::noinline, gnu::flatten]] void pack_blocks(const std::byte* source, size_t num_rows, size_t num_blocks,
                                                 std::byte* tile) {
  const Levels* levels = levels_of<Format>();
  for (size_t block = 0; block < num_blocks; ++block, tile += BlockLayout::of(kCoding).size) {
    // Sixteen short rows are more streams than processors follow, so the next tile's are fetched as one.
    const std::byte* ahead = source + (num_blocks + block) * kTileRows * sizeof(Format);
    for (size_t i = 0; i < kTileRows * sizeof(Format); i += kLineBytes) __builtin_prefetch(ahead + i, 0, 2);
    std::memset(tile, 0, num_rows < kTileRows ? BlockLayout::of(kCoding).size : BlockLayout::of(kCoding).codes);
    for (size_t row = 0; row < num_rows; ++row) {
      const Format& fields = reinterpret_cast<const Format*>(source)[row * num_blocks + block];
      RowPacker<Format, kCoding>(reinterpret_cast<uint8_t*>(tile), row, levels).pack(fields);
    }
  }
}

template <class Format>
void pack_tile(const std::byte* source, size_t num_rows, size_t num_blocks, bool widen, std::byte* tile) {
  if constexpr (Quantized<Format>) {
    if (widen) return pack_blocks<Format, widened(Format::kCoding)>(source, num_rows, num_blocks, tile);
    pack_blocks<Format, Format::kCoding>(source, num_rows, num_blocks, tile);
  } else {
    if (num_rows < kTileRows) std::memset(tile, 0, num_blocks * kTileRows * sizeof(Format));
    // Rows are often a power of two apart and share a cache set, so each is read a whole line at a time.
    for (size_t first = 0; first < num_blocks; first += kUnitSize) {
      for (size_t row = 0; row < num_rows; ++row) {
        for (size_t column = first; column < std::min(first + kUnitSize, num_blocks); ++column) {
          std::memcpy(tile + (column * kTileRows + row) * sizeof(Format),
                      source + (row * num_blocks + column) * sizeof(Format), sizeof(Format));
        }
      }
    }
  }
}

}  // namespace

size_t tile_bytes(const TensorView& tensor, bool widen) {
  size_t bytes = 0;
  formats::All::dispatch(tensor.type, [&]<class Format> {
    if constexpr (Quantized<Format>) {
      const int size = widen ? BlockLayout::of(widened(Format::kCoding)).size : BlockLayout::of(Format::kCoding).size;
      bytes = tensor.columns / Format::kCoding.block_size * size;
    } else {
      bytes = tensor.columns * kTileRows * sizeof(Format);
    }
  });
  return bytes;
}

void pack_tiles(const TensorView& tensor, bool widen, int begin, int end, std::byte* tiles) {
  const int per_matrix = tiles_per_matrix(tensor);
  const size_t num_blocks = tensor.columns / type_info(tensor.type).block_size;
  const size_t size = tile_bytes(tensor, widen);
  formats::All::dispatch(tensor.type, [&]<class Format> {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first_row = tile % per_matrix * kTileRows;
      pack_tile<Format>(tensor.row(tile / per_matrix * tensor.rows + first_row),
                        std::min<int64_t>(kTileRows, tensor.rows - first_row), num_blocks, widen,
                        tiles + (tile - begin) * size);
    }
  });
}

}  // namespace basalt::cpu
