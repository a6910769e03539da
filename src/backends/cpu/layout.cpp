#include "backends/cpu/layout.h"

#include <algorithm>
#include <cstring>

#include "formats/list.h"

namespace basalt::cpu {
namespace {

template <class T>
T load(const void* from) {
  T value{};
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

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
  for (size_t line = 0; line < kBits; ++line) store(words[line], lines + line * kLineBytes);
}

// The word of signs for each byte of a unit's signs, as its first.
constexpr auto kSpreadSigns = [] {
  std::array<uint32_t, 256> words{};
  for (uint32_t signs = 0; signs < 256; ++signs) {
    for (int i = 0; i < 8; ++i) words[signs] |= (signs >> i & 1) << sign_bit(i);
  }
  return words;
}();

// Fills the places of one row in a zeroed block.
template <Quantized Format>
class RowPacker {
 public:
  RowPacker(uint8_t* block, size_t row) : block_(block), row_(row) {}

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
  static constexpr Coding kCoding = Format::kCoding;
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
    auto quads = load<std::array<uint32_t, kQuadsPerUnit>>(unit.codes.data());
    if constexpr (kCoding.code_bits == 8) {
      static_assert(kCoding.bias == 128);
      for (uint32_t& quad : quads) quad ^= 0x80808080;
    }
    store_fields<kCoding.code_bits>(quads, word(kLayout.codes, index * kCoding.code_bits));
  }

  template <int kCodes>
  void put_codes(int index, const UnitOf<uint16_t, kCodes>& unit) const {
    for (int i = 0; i < kCodes; ++i) {
      const size_t at = (index * kCodes + i) * kTileRows + row_;
      block_[kLayout.codes + at] = static_cast<uint8_t>(unit.codes[i]);
      if constexpr (kLayout.high_bits > 0) {
        static_assert(8 % kLayout.high_bits == 0);
        const int bit = (index * kCodes + i) / kQuadSize * kLayout.high_bits;
        block_[kLayout.high_codes + bit / 8 * kLineBytes + at % kLineBytes] |= unit.codes[i] >> 8 << bit % 8;
      }
    }
    if constexpr (kCoding.codes == Codes::kSignedGrid) {
      uint32_t signs = 0;
      for (int group = 0; group < 4; ++group) signs |= kSpreadSigns[unit.signs >> 8 * group & 255] << group;
      if (kLayout.scale_in_signs) signs = (signs & 0x0FFFFFFF) | static_cast<uint32_t>(unit.scale[0] / 2) << 28;
      store(signs, word(kLayout.signs, index));
    }
  }

  uint8_t* block_;
  size_t row_;
};

template <class Format>
constexpr size_t tile_bytes_of(size_t columns) {
  if constexpr (Quantized<Format>) {
    return columns / Format::kCoding.block_size * BlockLayout::of(Format::kCoding).size;
  } else {
    return columns * kTileRows * sizeof(Format);
  }
}

// `source` holds `num_rows` rows of `num_blocks` blocks.
template <class Format>
void pack_tile(const std::byte* source, size_t num_rows, size_t num_blocks, std::byte* tile) {
  for (size_t block = 0; block < num_blocks; ++block) {
    for (size_t row = 0; row < num_rows; ++row) {
      const auto fields = load<Format>(source + (row * num_blocks + block) * sizeof(Format));
      if constexpr (Quantized<Format>) {
        constexpr size_t kSize = BlockLayout::of(Format::kCoding).size;
        RowPacker<Format>(reinterpret_cast<uint8_t*>(tile) + block * kSize, row).pack(fields);
      } else {
        store(fields, tile + (block * kTileRows + row) * sizeof(Format));
      }
    }
  }
}

}  // namespace

size_t tile_bytes(const TensorView& tensor) {
  size_t bytes = 0;
  formats::All::dispatch(tensor.type, [&]<class Format> { bytes = tile_bytes_of<Format>(tensor.columns); });
  return bytes;
}

void pack_tiles(const TensorView& tensor, int begin, int end, std::byte* tiles) {
  const int per_matrix = tiles_per_matrix(tensor);
  const size_t num_blocks = tensor.columns / type_info(tensor.type).block_size;
  formats::All::dispatch(tensor.type, [&]<class Format> {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first_row = tile % per_matrix * kTileRows;
      pack_tile<Format>(tensor.row(tile / per_matrix * tensor.rows + first_row),
                        std::min<int64_t>(kTileRows, tensor.rows - first_row), num_blocks,
                        tiles + tile * tile_bytes_of<Format>(tensor.columns));
    }
  });
}

}  // namespace basalt::cpu
