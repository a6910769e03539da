// A prompt's products on AMX. Two tiles of weights at a time are expanded to a panel of bfloat16, which meets 32 tokens
// at a time. Formats differ only in the expansion.

#include "backends/cpu/kernels/amx.h"
#include "backends/cpu/kernels/product.h"
#include "formats/list.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/amx_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/blocks-inl.h"

#if HWY_TARGET == HWY_AVX3_DL
HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPassTokens = 2 * amx::kLines;

// A unit of a tile as AMX takes it: [pair of columns][row][column].
using Square = Registers<Words, amx::kLines>;

struct PanelUnit {
  std::array<Square, kPanelTiles> tiles;
};
static_assert(2 * sizeof(PanelUnit) == panel_bytes(kUnitSize));

// Expands the columns [first, first + count) of a tile into square `place` of each unit. Floats that are wider than
// bfloat16 leave their remainders in `remainders`.
struct Expansion {
  const std::byte* tile;
  int first;
  int count;
  int place;
  PanelUnit* units;
  PanelUnit* remainders;
};

// Each byte from `source`, as `indices` says within its lane, where `mask` has a byte; else from `rest`.
HWY_INLINE Bytes merge_bytes(Bytes rest, uint32_t mask, Bytes source, uint32_t indices) {
  const Words lanes = (hn::Iota(kU32, 0) & hn::Set(kU32, 3)) * hn::Set(kU32, 0x04040404);
  return hn::IfThenElse(hn::BitCast(kU8, hn::Set(kU32, mask)) != hn::Zero(kU8),
                        hn::TableLookupBytes(source, hn::BitCast(kU8, lanes + hn::Set(kU32, indices))), rest);
}

// Two columns, truncated to bfloat16.
HWY_INLINE Words pair_of(Floats even, Floats odd) {
  return hn::BitCast(kU32, merge_bytes(hn::BitCast(kU8, odd), 0x0000FFFF, hn::BitCast(kU8, even), 0x0302));
}

template <Quantized Format, Coding kCoding>
HWY_NOINLINE HWY_FLATTEN void expand_blocks(const Expansion work, ReadAhead& shared_ahead) {
  using Packed = PackedBlocks<kCoding>;
  constexpr Shape kShape = Packed::kShape;
  // In this byte of the float kBase, a code adds its own value.
  constexpr int kCodeShift = kShape.full_range ? 8 : 16;
  constexpr float kBase = 1 << (23 - kCodeShift);
  // Truncation takes this share off a number, on average. Adding it first is nearly rounding, and free.
  constexpr float kLift = 1 + 0.72F / 256;

  ReadAhead ahead = shared_ahead;
  Packed packed(work.tile + Packed::bytes_of(work.first), levels_of<Format>());
  for (PanelUnit* out = work.units; out < work.units + work.count / kUnitSize;) {
    packed.next_block();
    HWY_UNROLL(1)
    for (int unit = 0; unit < kShape.units_per_block; ++unit, ++out) {
      ahead.advance<Packed::kUnitBytes, 2>();
      for (int v = 0; v < kTileVectors; ++v) {
        Floats factor = packed.d(v) * splat(kLift);
        Floats offset = factor;
        HWY_UNROLL(4)
        for (int pair = 0; pair < kQuadsPerUnit / 2; ++pair) {
          if (const int half = pair / 2; pair == 0 || (pair == 2 && kShape.scales_per_unit == 2)) {
            factor = packed.d(v) * splat(kLift) * packed.scale(unit, half, v);
            offset = factor * splat(-kBase - kShape.bias);
            if (kShape.has_min) offset = hn::MulAdd(packed.dmin(v) * splat(kLift), packed.min(unit, half, v), offset);
          }
          const QuadPair quads = packed.quads(unit, pair, v);
          const auto column = [&](int i) HWY_ATTR {
            const Bytes number =
                merge_bytes(hn::BitCast(kU8, splat(kBase)), 255 << kCodeShift, quads[i / 4], i % 4 << kCodeShift);
            return hn::MulAdd(hn::BitCast(kF32, number), factor, offset);
          };
          HWY_UNROLL(4)
          for (int i = 0; i < 4; ++i)
            out->tiles[work.place][4 * pair + i][v] = pair_of(column(2 * i), column(2 * i + 1));
        }
      }
    }
  }
  shared_ahead = ahead;
}

template <class Weight>
HWY_NOINLINE HWY_FLATTEN void expand_floats(const Expansion work, ReadAhead& ahead) {
  const auto remainder = [](Floats x) HWY_ATTR { return x - (x & hn::BitCast(kF32, hn::Set(kU32, 0xFFFF0000))); };
  const Weight* columns = reinterpret_cast<const Weight*>(work.tile) + work.first * kTileRows;
  for (int unit = 0; unit < work.count / kUnitSize; ++unit) {
    ahead.advance<sizeof(Weight) * kUnitSize * kTileRows, 2>();
    for (int line = 0; line < amx::kLines; ++line, columns += 2 * kTileRows) {
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats even = load_floats(columns + v * kLanes);
        const Floats odd = load_floats(columns + kTileRows + v * kLanes);
        work.units[unit].tiles[work.place][line][v] = pair_of(even, odd);
        if constexpr (!std::is_same_v<Weight, BFloat>) {
          work.remainders[unit].tiles[work.place][line][v] = pair_of(remainder(even), remainder(odd));
        }
      }
    }
  }
}

// Registers 0 to 3 are the sums, [16 tokens][tile]; 4 and 5 are tokens; 6 and 7 are tiles.
HWY_INLINE void add_units(const PanelUnit* weights, int num_units, const BFloat* x, ptrdiff_t x_stride,
                          int num_tokens) {
  for (int unit = 0; unit < num_units; ++unit, x += x_stride) {
    amx::stream<4>(x);
    amx::load<6>(&weights[unit].tiles[0]);
    amx::multiply_add<0, 4, 6>();
    amx::load<7>(&weights[unit].tiles[1]);
    amx::multiply_add<1, 4, 7>();
    if (num_tokens <= amx::kLines) continue;
    amx::stream<5>(x + amx::kLines * kUnitSize);
    amx::multiply_add<2, 5, 6>();
    amx::multiply_add<3, 5, 7>();
  }
}

HWY_INLINE void store_sums(int num_tokens, int num_tiles, float* out, ptrdiff_t stride) {
  std::array<Registers<Floats, kPanelTiles>, kPassTokens> sums;
  amx::store<0>(&sums[0][0], sizeof sums[0]);
  amx::store<1>(&sums[0][1], sizeof sums[0]);
  if (num_tokens > amx::kLines) {
    amx::store<2>(&sums[amx::kLines][0], sizeof sums[0]);
    amx::store<3>(&sums[amx::kLines][1], sizeof sums[0]);
  }
  for (int t = 0; t < num_tokens; ++t, out += stride) {
    store_rows(std::array<Column<Floats>, 1>{sums[t][0]}, out, 0);
    if (num_tiles > 1) store_rows(std::array<Column<Floats>, 1>{sums[t][1]}, out + kTileRows, 0);
  }
}

// The first pass over a panel expands it, a segment at a time. If there is no other pass, the segments all take the
// same place, which stays in the first-level cache.
void multiply_panels(const Product& product, void (*expand)(Expansion, ReadAhead&), std::byte* scratch) {
  const amx::Session session;
  const Activations& x = product.input;
  const bool is_float = type_info(product.type).block_size == 1;
  auto* panel = reinterpret_cast<PanelUnit*>(scratch);
  const int num_units = x.width / kUnitSize;

  for (int tile = 0; tile < product.num_tiles; tile += kPanelTiles) {
    const int num_tiles = std::min(kPanelTiles, product.num_tiles - tile);
    const std::byte* tiles = product.tiles + tile * product.tile_bytes;
    ReadAhead ahead(tiles + kPanelTiles * product.tile_bytes, kMostRuns, kPanelTiles * product.tile_bytes / kMostRuns);

    for (int first = 0; first < product.tokens.count; first += kPassTokens) {
      const int num_tokens = std::min(kPassTokens, product.tokens.count - first);
      float* out = product.out + first * product.out_stride + tile * kTileRows;
      for (int t = 0; t < num_tokens; ++t) prefetch(out + t * product.out_stride, 0, kPanelTiles * kLineBytes);
      amx::zero<0>();
      amx::zero<1>();
      amx::zero<2>();
      amx::zero<3>();
      for (int unit = 0; unit < num_units; unit += kUnitsPerSegment) {
        const int count = std::min(kUnitsPerSegment, num_units - unit);
        PanelUnit* weights = panel + (product.tokens.count > kPassTokens ? unit : 0);
        PanelUnit* remainders = weights + num_units;
        for (int i = 0; i < num_tiles && first == 0; ++i) {
          expand({tiles + i * product.tile_bytes, unit * kUnitSize, count * kUnitSize, i, weights, remainders}, ahead);
        }
        const auto add = [&](const PanelUnit* from, int x_unit) HWY_ATTR {
          add_units(from, count, x.rounded_unit(x_unit, product.tokens.first + first), x.rounded_stride(), num_tokens);
        };
        add(weights, unit);
        if (is_float) add(weights, num_units + unit);
        if (is_float && product.type != Type::kBF16) add(remainders, unit);
      }
      store_sums(num_tokens, num_tiles, out, product.out_stride);
    }
  }
}

void multiply_rounded(const Product& product, std::byte* scratch) {
  auto* expand = product.type == Type::kF16    ? expand_floats<Half>
                 : product.type == Type::kBF16 ? expand_floats<BFloat>
                                               : expand_floats<float>;
  formats::All::dispatch(product.type, [&]<class Format> {
    if constexpr (Quantized<Format>) {
      expand =
          product.widened ? expand_blocks<Format, widened(Format::kCoding)> : expand_blocks<Format, Format::kCoding>;
    }
  });
  multiply_panels(product, expand, scratch);
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace basalt::cpu {

void multiply_rounded([[maybe_unused]] const Product& product, [[maybe_unused]] std::byte* scratch) {
#if HWY_TARGETS & HWY_AVX3_DL
  N_AVX3_DL::multiply_rounded(product, scratch);
#endif
}

}  // namespace basalt::cpu
#endif
