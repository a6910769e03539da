#include "backends/cpu/kernels/product.h"
#include "formats/list.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/quantized_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// The tokens that share a pass over packed weights, and over unpacked ones. A pass has a sum for each vector of rows
// and each token.
constexpr int kUnpackedTokens = 8 / kTileVectors;
constexpr int kPackedTokens = HWY_NATIVE_FMA ? std::min(4, kUnpackedTokens) : 1;

// sums += float(unit . activations) * their scale, for the unit `unit` of its block and `x_unit` of its segment.
template <int kTokens, class Blocks>
HWY_INLINE void add_unit(const Blocks& weights, int unit, const Segment* x, ptrdiff_t x_unit,
                         Registers<Floats, kTokens>& sums) {
  constexpr Shape kShape = Blocks::kShape;
  using UnitDot = Dot<kShape>;
  using Pair = decltype(weights.quads(0, 0, 0));
  Column<Pair> pairs{};
  Registers<typename UnitDot::Chain, kTokens> chains{};
  Registers<typename UnitDot::Total, kTokens> totals{};
  for (int v = 0; v < kTileVectors; ++v) {
    for (auto& total : totals) total[v] = weights.offset(unit, v);
  }

  HWY_UNROLL(8)
  for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
    const int part = quad / kShape.chain;
    Column<typename Pair::value_type> quads{};
    for (int v = 0; v < kTileVectors; ++v) {
      if (quad % 2 == 0) pairs[v] = weights.quads(unit, quad / 2, v);
      quads[v] = pairs[v][quad % 2];
    }
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) {
      if (quad % kShape.chain == 0) chains[t].fill(UnitDot::start(x[t], x_unit, part));
      UnitDot::add(chains[t], quads, x[t].quads[kQuadsPerUnit * x_unit + quad]);
      for (int v = 0; v < kTileVectors && (quad + 1) % kShape.chain == 0; ++v) {
        const auto scale = weights.scale(unit, quad * kShape.scales_per_unit / kQuadsPerUnit, v);
        totals[t][v] = UnitDot::finish(chains[t][v], scale, totals[t][v], x[t], x_unit, part);
      }
    }
  }
  HWY_UNROLL(8)
  for (int t = 0; t < kTokens; ++t) {
    for (int v = 0; v < kTileVectors; ++v) {
      sums[t][v] = fused(UnitDot::to_floats(totals[t][v]), splat(x[t].scales[x_unit]), sums[t][v]);
    }
  }
}

// The same for the unit's mins. Floats hold their products with sums of activations exactly.
template <int kTokens, class Blocks>
HWY_INLINE void add_mins(const Blocks& weights, int unit, const Segment* x, ptrdiff_t x_unit,
                         Registers<Floats, kTokens>& sums) {
  constexpr int kParts = Blocks::kShape.scales_per_unit;
  HWY_UNROLL(8)
  for (int t = 0; t < kTokens; ++t) {
    const float* x_sums = &x[t].sums[Segment::sum_index(std::max(kParts, 1), x_unit, 0)];
    for (int v = 0; v < kTileVectors; ++v) {
      Floats total = splat(x_sums[0]);
      if (kParts > 0) total *= weights.min(unit, 0, v);
      if (kParts > 1) total = hn::MulAdd(splat(x_sums[1]), weights.min(unit, 1, v), total);
      sums[t][v] = fused(total, splat(x[t].scales[x_unit]), sums[t][v]);
    }
  }
}

// The loop over a segment of ops/arithmetic.h. It calls `on_unit` before each unit.
template <int kTokens, class Blocks, class OnUnit>
HWY_INLINE Registers<Floats, kTokens> multiply_segment(Blocks& weights, int num_columns, const Segment* x,
                                                       const OnUnit& on_unit) {
  constexpr int kUnits = Blocks::kShape.units_per_block;
  Registers<Floats, kTokens> sums{};
  Registers<Floats, kTokens> block_sums{};
  const auto add_block = [&](const auto& factor) HWY_ATTR {
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kTileVectors; ++v) sums[t][v] = fused(factor(v), block_sums[t][v], sums[t][v]);
    }
    clear(block_sums);
  };
  clear(sums);
  clear(block_sums);

  const ptrdiff_t num_units = kUnits == kUnitsPerSegment ? kUnits : num_columns / kUnitSize;
  HWY_UNROLL(1)
  for (ptrdiff_t first = 0; first < num_units; first += kUnits) {
    weights.next_block();
    HWY_UNROLL(1)
    for (int unit = 0; unit < kUnits; ++unit) {
      on_unit();
      add_unit<kTokens>(weights, unit, x, first + unit, block_sums);
    }
    add_block([&](int v) HWY_ATTR { return weights.d(v); });
    if constexpr (Blocks::kShape.has_min) {
      HWY_UNROLL(2)
      for (int unit = 0; unit < kUnits; ++unit) add_mins<kTokens>(weights, unit, x, first + unit, block_sums);
      add_block([&](int v) HWY_ATTR { return weights.dmin(v); });
    }
  }
  return sums;
}

HWY_INLINE const Segment* segments_of(const Product& product, int column) {
  return product.input.segments + ptrdiff_t{column} / kSegmentSize * product.input.num_tokens + product.tokens.first;
}

// All tiles times the kTokens tokens from `first` on, which take the weights as they are decoded into registers.
// Tiles are taken as equal runs, which take turns by segments, while prefetches go round them a segment ahead.
template <Coding kCoding, int kTokens>
HWY_NOINLINE HWY_FLATTEN void multiply_packed(const Product product, const Levels* levels, int first) {
  using Packed = PackedBlocks<kCoding>;
  Packed weights(product.tiles, levels);
  const int width = product.input.width;
  float* out = product.out + first * product.out_stride;

  for (int begin = 0; begin < product.num_tiles;) {
    const int num_runs = std::min(kMostRuns, product.num_tiles - begin);
    const int run_tiles = (product.num_tiles - begin) / num_runs;
    ReadAhead ahead(product.tiles + begin * product.tile_bytes, num_runs, run_tiles * product.tile_bytes);
    const auto prefetch_unit = [&]() HWY_ATTR { ahead.advance<Packed::kUnitBytes>(); };
    HWY_UNROLL(1)
    for (int i = 0; i < num_runs * kUnitsPerSegment; ++i) prefetch_unit();

    const int end = begin + num_runs * run_tiles;
    for (int step = begin; step < begin + run_tiles; ++step) {
      for (int column = 0; column < width; column += kSegmentSize) {
        const Segment* x = segments_of(product, column) + first;
        for (int tile = step; tile < end; tile += run_tiles) {
          weights.seek(product.tiles + tile * product.tile_bytes + Packed::bytes_of(column));
          const auto sums =
              multiply_segment<kTokens>(weights, std::min(width - column, kSegmentSize), x, prefetch_unit);
          add_results(sums, column == 0, out + tile * kTileRows, product.out_stride);
        }
      }
    }
    begin = end;
  }
}

// One segment of the product's only tile times its tokens, which are a multiple of kUnpackedTokens.
template <Shape kShape>
HWY_NOINLINE HWY_FLATTEN void multiply_unpacked(const UnpackedSegment<kShape>& segment, int column,
                                                const Product product) {
  const Segment* segments = segments_of(product, column);
  const int num_columns = std::min(product.input.width - column, kSegmentSize);
  for (int first = 0; first < product.tokens.count; first += kUnpackedTokens) {
    // The next tokens' values and scales come from the second-level cache meanwhile.
    const bool is_last = first + kUnpackedTokens == product.tokens.count;
    const Segment* next = segments + (is_last ? product.input.num_tokens : first + kUnpackedTokens);
    for (int t = 0; t < kUnpackedTokens; ++t) prefetch(next + t, 0, kSegmentSize + kLineBytes);
    UnpackedBlocks<kShape> weights(segment);
    const auto sums = multiply_segment<kUnpackedTokens>(weights, num_columns, segments + first, [] {});
    add_results(sums, column == 0, product.out + first * product.out_stride, product.out_stride);
  }
}

template <Coding kCoding>
HWY_NOINLINE void multiply_coding(const Product& product, const Levels* levels) {
  using Packed = PackedBlocks<kCoding>;
  const auto multiply_from = [&](int first, const Product& part) HWY_ATTR {
    for_groups<kPackedTokens>(first, part.tokens.count, [&]<int kTokens>(int group) HWY_ATTR {
      multiply_packed<kCoding, kTokens>(part, levels, group);
    });
  };
  if (product.tokens.count <= kPackedTokens) return multiply_from(0, product);

  // A tile at a time, so that it is read from memory once.
  const int num_unpacked =
      product.tokens.count < 2 * kUnpackedTokens ? 0 : product.tokens.count / kUnpackedTokens * kUnpackedTokens;
  Product tile = product;
  tile.num_tiles = 1;
  for (int index = 0; index < product.num_tiles; ++index) {
    Product grouped = tile;
    grouped.tokens.count = num_unpacked;
    for (int column = 0; column < product.input.width && num_unpacked > 0; column += kSegmentSize) {
      UnpackedSegment<Packed::kShape> segment;
      segment.template unpack<kCoding>(tile.tiles + Packed::bytes_of(column), levels,
                                       std::min(product.input.width - column, kSegmentSize));
      multiply_unpacked(segment, column, grouped);
    }
    multiply_from(num_unpacked, tile);
    tile.tiles += product.tile_bytes;
    tile.out += kTileRows;
  }
}

void multiply_quantized(const Product& product) {
  formats::All::dispatch(product.type, [&]<class Format> {
    if constexpr (Quantized<Format>) {
      if (product.widened) return multiply_coding<widened(Format::kCoding)>(product, levels_of<Format>());
      multiply_coding<Format::kCoding>(product, levels_of<Format>());
    }
  });
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void multiply_quantized(const Product& product) { HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_quantized)(product); }

}  // namespace basalt::cpu
#endif
