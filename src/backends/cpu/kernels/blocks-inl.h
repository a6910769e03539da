// The two sources of quantized weights for a product: a block as it was packed, and one that has been unpacked for
// many tokens. Both give the fields of vector `v` of a tile's rows.

#if defined(BASALT_CPU_BLOCKS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BASALT_CPU_BLOCKS_INL
#undef BASALT_CPU_BLOCKS_INL
#else
#define BASALT_CPU_BLOCKS_INL
#endif

#include <cstring>

#include "backends/cpu/kernels/dot-inl.h"
#include "backends/cpu/levels.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {

// Two consecutive quads, as integer + bias.
using QuadPair = std::array<Bytes, 2>;

// Moves `mask`, in every byte, from bit `from` to bit `to`, and clears the rest.
HWY_INLINE Bytes move_bits(Bytes bytes, int mask, int from, int to) {
  auto shorts = hn::BitCast(kU16, bytes);
  if (from > to) shorts = hn::ShiftRightSame(shorts, from - to);
  if (from < to) shorts = hn::ShiftLeftSame(shorts, to - from);
  return hn::BitCast(kU8, shorts) & hn::Set(kU8, static_cast<uint8_t>(mask << to));
}

// table[indices[lane]]. Below 512 bits, single loads beat the gather instruction.
template <class Tag, class Index>
HWY_INLINE hn::Vec<Tag> gather(Tag tag, const uint32_t* table, const Index* indices) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    // Loads are what is scarce, so indices come two at a time.
    constexpr int kBits = 8 * sizeof(Index);
    hwy::UnsignedFromSize<2 * sizeof(Index)> low = 0;
    auto high = low;
    std::memcpy(&low, indices, sizeof low);
    std::memcpy(&high, indices + 2, sizeof high);
    return hn::Dup128VecFromValues(tag, table[static_cast<Index>(low)], table[low >> kBits],
                                   table[static_cast<Index>(high)], table[high >> kBits]);
  } else if constexpr (hn::MaxLanes(Tag()) == 8) {
    return hn::Combine(tag, gather(hn::Half<Tag>(), table, indices + 4), gather(hn::Half<Tag>(), table, indices));
  } else {
    return hn::GatherIndex(tag, table, hn::PromoteTo(kI32, hn::LoadU(kNarrow<Index>, indices)));
  }
}

// table[256 * high + low] for each byte. Permutes of 128 bytes beat gathers up to tables of a thousand.
template <int kBits>
HWY_INLINE Bytes permute(const uint8_t* table, Bytes low, Bytes high) {
  if constexpr (kBits == 7) {
    return hn::TwoTablesLookupLanes(kU8, hn::Load(kU8, table), hn::Load(kU8, table + kLineBytes),
                                    hn::IndicesFromVec(kU8, low & hn::Set(kU8, 127)));
  } else {
    return hn::IfThenElse(hn::TestBit(kBits > 8 ? high : low, hn::Set(kU8, 1 << (kBits - 1) % 8)),
                          permute<kBits - 1>(table + (1 << (kBits - 1)), low, high),
                          permute<kBits - 1>(table, low, high));
  }
}

// Reads the layout of layout.h, one block after another.
template <Coding kCoding>
class PackedBlocks {
 public:
  static constexpr BlockLayout kLayout = BlockLayout::of(kCoding);
  static constexpr Shape kShape = Shape::of(kCoding);
  static constexpr int kUnitBytes = kLayout.size / kShape.units_per_block;

  HWY_INLINE PackedBlocks(const std::byte* first, const Levels* levels)
      : next_(reinterpret_cast<const uint8_t*>(first)) {
    if constexpr (kCoding.codes != Codes::kLinear) {
      tables_ = levels;
      levels_ = hn::BitCast(kU8, hn::LoadDup128(kI8, levels->integers.data())) + hn::Set(kU8, kShape.bias);
    }
  }

  static constexpr ptrdiff_t bytes_of(ptrdiff_t num_columns) { return num_columns / kCoding.block_size * kLayout.size; }

  HWY_INLINE void seek(const std::byte* block) { next_ = reinterpret_cast<const uint8_t*>(block); }

  HWY_INLINE void next_block() {
    block_ = next_;
    next_ += kLayout.size;
    if constexpr (kPermutes) {
      look_up_codes();
    } else if constexpr (kLayout.high_bits > 0) {
      join_codes();
    }
  }

  HWY_INLINE Floats d(int v) const {
    return kCoding.exponent == 0 ? halves(0, v) : halves(0, v) * splat(kCoding.d_factor());
  }
  HWY_INLINE Floats dmin(int v) const { return halves(kLayout.dmin, v); }

  HWY_INLINE auto scale(int unit, int half, int v) const {
    if constexpr (kLayout.scale_in_signs) {
      if (half > 0) return Dot<kShape>::scale_of(small_number(kLayout.scales, unit, v));
      const Words top = hn::ShiftRight<27>(hn::BitCast(kU32, line(kLayout.signs, unit, v)));
      return Dot<kShape>::scale_of(hn::BitCast(kI32, top) | hn::Set(kI32, 1));
    } else {
      return Dot<kShape>::scale_of(small_number(kLayout.scales, unit * kShape.scales_per_unit + half, v));
    }
  }

  HWY_INLINE Floats min(int unit, int half, int v) const {
    return hn::ConvertTo(kF32, small_number(kLayout.mins, unit * kShape.scales_per_unit + half, v));
  }

  // What a unit's total starts from.
  static HWY_INLINE auto offset(int /*unit*/, int /*v*/) { return Dot<kShape>::zero(); }

  HWY_INLINE QuadPair quads(int unit, int pair, int v) const {
    QuadPair result{};
    if constexpr (kCoding.code_width > 1) {
      result = grid_indices(unit, pair, v);
    } else {
      result = {codes(unit, 2 * pair, v), codes(unit, 2 * pair + 1, v)};
    }
    if constexpr (kCoding.codes != Codes::kLinear) {
      for (Bytes& quad : result) quad = hn::TableLookupBytes(levels_, quad);
    }
    return result;
  }

 private:
  static constexpr int kNumCodes = kShape.units_per_block * kCoding.codes_per_unit() * kTileRows;
  static constexpr bool kPermutes = kTileVectors == 1 && kCoding.codes == Codes::kSignedGrid;

  HWY_INLINE Bytes line(int offset, ptrdiff_t index, int v) const {
    return hn::LoadU(kU8, block_ + offset + index * kLineBytes + v * kLanes * kQuadSize);
  }

  HWY_INLINE Floats halves(int offset, int v) const {
    return load_floats(reinterpret_cast<const Half*>(block_ + offset) + v * kLanes);
  }

  // A scale or a min.
  HWY_INLINE Ints small_number(int offset, size_t index, int v) const {
    const uint8_t* rows = block_ + offset + v * kLanes;
    if constexpr (kCoding.scales == Scales::kNone) {
      return hn::Set(kI32, 1);
    } else if constexpr (kCoding.scales == Scales::kBytes) {
      return hn::PromoteTo(kI32, hn::BitCast(kNarrow<int8_t>, hn::LoadU(kNarrow<uint8_t>, rows + index * kTileRows)));
    } else {
      const Ints pairs = hn::PromoteTo(kI32, hn::LoadU(kNarrow<uint8_t>, rows + index / 2 * kTileRows));
      const Ints nibbles = hn::ShiftRightSame(pairs, static_cast<int>(index % 2 * 4)) & hn::Set(kI32, 15);
      return kCoding.scales == Scales::kOddNibbles ? (nibbles + nibbles) | hn::Set(kI32, 1) : nibbles;
    }
  }

  // One of the eight fields in group `group` of kBits lines.
  template <int kBits>
  HWY_INLINE Bytes field(int offset, ptrdiff_t group, int index, int v) const {
    Bytes result = hn::Zero(kU8);
    HWY_UNROLL(3)
    for (const Piece& piece : kPieces<kBits>[index]) {
      if (piece.size == 0) break;
      result |= move_bits(line(offset, group * kBits + piece.line, v), (1 << piece.size) - 1, piece.from, piece.to);
    }
    return result;
  }

  HWY_INLINE Bytes codes(int unit, int quad, int v) const {
    const Bytes stored = field<kCoding.code_bits>(kLayout.codes, unit, quad, v);
    return kCoding.code_bits == 8 ? stored ^ hn::Set(kU8, kShape.bias) : stored;
  }

  // Gives a grid's codes their high bits.
  HWY_INLINE void join_codes() {
    HWY_UNROLL(16)
    for (int i = 0; i < kNumCodes / kLineBytes; ++i) {
      for (int v = 0; v < kTileVectors; ++v) {
        Bytes high = field<kLayout.high_bits>(kLayout.high_codes, i / 8, i % 8, v);
        if (kCoding.one_nudge) high |= move_bits(hn::LoadDup128(kU8, block_ + kLayout.signs), 1, i, kLayout.high_bits);
        auto* joined = reinterpret_cast<uint8_t*>(&joined_codes_[i * kLineBytes + v * kLanes * kQuadSize]);
        hn::StoreInterleaved2(line(kLayout.codes, i, v), high, kU8, joined);
      }
    }
  }

  // Where a vector is a whole line, it finds the folded patterns of 64 codes at once.
  HWY_INLINE void look_up_codes() {
    HWY_UNROLL(8)
    for (int i = 0; i < kNumCodes / kLineBytes; ++i) {
      Bytes high = hn::Zero(kU8);
      if constexpr (kLayout.high_bits > 0) high = field<kLayout.high_bits>(kLayout.high_codes, i / 8, i % 8, 0);
      for (int byte = 0; byte < 2; ++byte) {
        folded_[i][byte] = permute<kCoding.code_bits>(tables_->folded[byte].data(), line(kLayout.codes, i, 0), high);
      }
    }
  }

  HWY_INLINE Bytes unfold(int unit, int code) const {
    constexpr int kShift = Levels::fold_shift(kCoding);
    const Words sources = (hn::Iota(kU32, 0) + hn::Set(kU32, code % kQuadSize * kTileRows)) * hn::Set(kU32, 0x01010101);
    const auto& [first, second] = folded_[unit * kCoding.codes_per_unit() / kQuadSize + code / kQuadSize];
    const Bytes twice = hn::TwoTablesLookupLanes(
        kU8, first, second, hn::IndicesFromVec(kU8, hn::BitCast(kU8, sources + hn::Set(kU32, 0x40004000))));
    const auto shifted = hn::BitCast(kU16, twice) >> hn::BitCast(kU16, hn::Set(kU32, kShift << 16));
    return hn::BitCast(kU8, shifted) & hn::Set(kU8, kShift == 4 ? 0x0F : 0x33);
  }

  HWY_INLINE Bytes patterns(int unit, int code, int v) const {
    if constexpr (kPermutes) return unfold(unit, code);
    const uint32_t* table = tables_->patterns.data();
    const ptrdiff_t first = ptrdiff_t{unit * kCoding.codes_per_unit() + code} * kTileRows + v * kLanes;
    if constexpr (kLayout.high_bits > 0) return hn::BitCast(kU8, gather(kU32, table, &joined_codes_[first]));
    return hn::BitCast(kU8, gather(kU32, table, block_ + kLayout.codes + first));
  }

  HWY_INLINE Bytes signs(int unit, int v) const {
    const Bytes stored = line(kLayout.signs, unit, v);
    if constexpr (!kLayout.scale_in_signs) return stored;
    // The top nibble of `all` is the scale xor the seven signs, whose parity is the eighth.
    Words all = hn::BitCast(kU32, stored);
    all ^= hn::ShiftLeft<16>(all);
    all ^= hn::ShiftLeft<8>(all);
    all ^= hn::ShiftLeft<4>(all);
    return stored ^ hn::BitCast(kU8, all & hn::Set(kU32, 0xF0000000));
  }

  HWY_INLINE QuadPair grid_indices(int unit, int pair, int v) const {
    constexpr int kSign = Levels::index_bits(kCoding) - 1;
    if constexpr (kCoding.code_width == kQuadSize) {
      return {patterns(unit, 2 * pair, v) | move_bits(signs(unit, v), 1, pair, kSign),
              patterns(unit, 2 * pair + 1, v) | move_bits(signs(unit, v), 1, pair + 4, kSign)};
    } else {
      Bytes both = patterns(unit, pair, v);
      if (kCoding.codes == Codes::kSignedGrid) both |= move_bits(signs(unit, v), 0x11, pair, kSign);
      return {move_bits(both, 15, 0, 0), move_bits(both, 15, 4, 0)};
    }
  }

  const uint8_t* next_;
  const uint8_t* block_ = nullptr;
  const Levels* tables_ = nullptr;
  Bytes levels_;
  alignas(kLineBytes) std::array<uint16_t, (kLayout.high_bits > 0 && !kPermutes ? kNumCodes : 0)> joined_codes_;
  Registers<Bytes, kPermutes ? kNumCodes / kLineBytes : 0, 2> folded_;
};

// A segment of a tile with every field ready to multiply. It stays in the first-level cache.
template <Shape kBlockShape>
struct UnpackedSegment {
  static constexpr Shape kShape = kBlockShape;
  static constexpr bool kFlips = kMultipliesPairs && kShape.full_range;
  using Quad = std::conditional_t<kFlips, FlippedQuad, Bytes>;

  struct UnitFields {
    Registers<std::array<Quad, 2>, kQuadsPerUnit / 2> quads;
    std::array<typename Dot<kShape>::Total, kFlips ? kTileVectors : 0> offsets;
    Registers<typename Dot<kShape>::Scale, kShape.scales_per_unit> scales;
    Registers<Floats, kShape.has_min ? kShape.scales_per_unit : 0> mins;
  };

  struct Block {
    std::array<Floats, kTileVectors> d;
    std::array<Floats, kShape.has_min ? kTileVectors : 0> dmin;
    std::array<UnitFields, kShape.units_per_block> units;
  };

  // The union leaves them unconstructed.
  union {
    std::array<Block, kUnitsPerSegment / kShape.units_per_block> blocks;
  };

  HWY_INLINE UnpackedSegment() {}  // NOLINT(modernize-use-equals-default): that would be deleted.

  template <Coding kCoding>
  HWY_NOINLINE HWY_FLATTEN void unpack(const std::byte* first, const Levels* levels, int num_columns) {
    using Packed = PackedBlocks<kCoding>;
    Packed packed(first, levels);
    for (int index = 0; index < num_columns / kCoding.block_size; ++index) {
      packed.next_block();
      Block& block = blocks[index];
      for (int v = 0; v < kTileVectors; ++v) {
        block.d[v] = packed.d(v);
        if constexpr (kShape.has_min) block.dmin[v] = packed.dmin(v);
      }
      HWY_UNROLL(1)
      for (int unit = 0; unit < kShape.units_per_block; ++unit) {
        prefetch(first, kPrefetchBytes + (index * kShape.units_per_block + unit) * Packed::kUnitBytes,
                 Packed::kUnitBytes);
        for (int v = 0; v < kTileVectors; ++v) unpack_unit(packed, unit, v, block.units[unit]);
      }
    }
  }

  template <class Packed>
  static HWY_INLINE void unpack_unit(const Packed& packed, int unit, int v, UnitFields& fields) {
    std::array<QuadPair, kQuadsPerUnit / 2> quads{};
    HWY_UNROLL(4)
    for (int pair = 0; pair < kQuadsPerUnit / 2; ++pair) quads[pair] = packed.quads(unit, pair, v);
    if constexpr (kFlips) {
      Shorts shortfall = hn::Zero(kI16);
      HWY_UNROLL(8)
      for (int i = 0; i < kQuadsPerUnit; ++i)
        fields.quads[i / 2][v][i % 2] = FlippedQuad::of(quads[i / 2][i % 2], shortfall);
      fields.offsets[v] = hn::WidenMulPairwiseAdd(kI32, shortfall, packed.scale(unit, 0, v));
    } else {
      for (int pair = 0; pair < kQuadsPerUnit / 2; ++pair) fields.quads[pair][v] = quads[pair];
    }
    for (int half = 0; half < kShape.scales_per_unit; ++half) {
      fields.scales[half][v] = packed.scale(unit, half, v);
      if constexpr (kShape.has_min) fields.mins[half][v] = packed.min(unit, half, v);
    }
  }
};

// Reads an UnpackedSegment as PackedBlocks reads a packed one.
template <Shape kBlockShape>
class UnpackedBlocks {
 public:
  static constexpr Shape kShape = kBlockShape;

  HWY_INLINE explicit UnpackedBlocks(const UnpackedSegment<kShape>& segment) : next_(segment.blocks.data()) {}

  HWY_INLINE void next_block() { block_ = next_++; }
  HWY_INLINE Floats d(int v) const { return block_->d[v]; }
  HWY_INLINE Floats dmin(int v) const { return block_->dmin[v]; }
  HWY_INLINE Floats min(int unit, int half, int v) const { return block_->units[unit].mins[half][v]; }
  HWY_INLINE auto quads(int unit, int pair, int v) const { return block_->units[unit].quads[pair][v]; }

  HWY_INLINE auto offset(int unit, int v) const {
    if constexpr (UnpackedSegment<kShape>::kFlips) {
      return block_->units[unit].offsets[v];
    } else {
      return Dot<kShape>::zero();
    }
  }

  HWY_INLINE auto scale(int unit, int half, int v) const {
    if constexpr (kShape.scales_per_unit == 0) {
      return Dot<kShape>::scale_of(hn::Set(kI32, 1));
    } else {
      return block_->units[unit].scales[half][v];
    }
  }

 private:
  const UnpackedSegment<kShape>::Block* next_;
  const UnpackedSegment<kShape>::Block* block_ = nullptr;
};

}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
